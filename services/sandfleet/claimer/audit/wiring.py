"""The audit stream, and the parts and rights that fill it."""

from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.bus import StreamSpec
from sandfleet.bus.permissions import owning
from sandfleet.claimer.audit.rules import CONFIG_MAP, RuleAudit
from sandfleet.claimer.audit.sandboxes import SandboxAudit
from sandfleet.claimer.audit.secrets import SecretAudit
from sandfleet.claimer.audit.shares import AuditShares
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.kube import HUB, clock
from sandfleet.kube.resource import CONFIG_MAPS
from sandfleet.messages import subjects
from sandfleet.resources.keys.signing import Keyring
from sandfleet.runtime.audit import callers, log
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime

SYSTEM_RULE = Rule(CONFIG_MAPS, ("get", "patch"), names=(CONFIG_MAP,))
PUBLISHES = (*log.PUBLISHES, *callers.PUBLISHES, *owning(subjects.AUDIT_STREAM))
# Small, so that it fits into a NATS that was sized without it.
FIRST_BYTES = 16 << 20


@dataclass(frozen=True)
class Audit:
    log: log.AuditLog
    callers: callers.Callers
    sandboxes: SandboxAudit
    secrets: SecretAudit
    rules: RuleAudit
    shares: AuditShares


def start_audit(
    runtime: Runtime[ClaimerSettings], keys: Keyring, find: Callable[[str], CachedSandbox | None]
) -> Audit:
    settings, hub, kept_seconds = runtime.settings, runtime.kube(HUB), runtime.settings.audit_hours * 3600
    runtime.own_stream(
        StreamSpec(
            name=subjects.AUDIT_STREAM,
            subjects=(f"{subjects.AUDIT}.>",),
            replicas=settings.stream_replicas,
            max_age_seconds=kept_seconds,
            max_bytes=settings.audit_megabytes << 20,
            first_bytes=min(FIRST_BYTES, settings.audit_megabytes << 20),
            refuses_when_full=True,
        )
    )
    audit_log, who = log.AuditLog(runtime.bus, runtime.service.name), callers.Callers(runtime.bus)
    sandboxes = SandboxAudit(audit_log, keys, find, kept_seconds, clock.now)
    secrets = SecretAudit(audit_log, sandboxes.add, keys, clock.now)
    rules = RuleAudit(audit_log, hub, settings.system_namespace, who, runtime.owns, kept_seconds, clock.now)
    shares = AuditShares(runtime.bus, settings.owner_share)
    audit_log.grew.connect(shares.note)
    for part in audit_log, rules, shares:
        runtime.spawn(part.run())
    return Audit(audit_log, who, sandboxes, secrets, rules, shares)

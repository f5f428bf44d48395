"""A Sandbox with its lock read back."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from sandfleet.claimer.model.agent_plan import AgentPlan
from sandfleet.claimer.model.record import ClaimKey, Intent
from sandfleet.claimer.model.sizes import size_of
from sandfleet.kube import Json
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.messages.labels import without_reserved
from sandfleet.messages.network import NetworkRules
from sandfleet.messages.replies import Size
from sandfleet.resources import names
from sandfleet.resources.keys.signing import Keyring, Lock
from sandfleet.resources.sandboxes.network_rules import read_rules
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.runtime.caching.cache import PARTIAL


@dataclass(frozen=True, slots=True)
class VerifiedClaim:
    """The claim whose lock is on a sandbox, with what that claim wrote there."""

    claim: ClaimKey
    lock: Lock
    labels: dict[str, str]
    annotations: dict[str, str]
    run_seconds: int | None
    """Set if it pauses on expiry."""
    first_image: str | None
    revocation: str | None = None
    snapshot: str | None = None
    forked_from: str | None = None

    @property
    def reserved(self) -> bool:
        """It failed its setup, and was kept."""
        return names.RESERVED_LABEL in self.labels


class FirewallPod(NamedTuple):
    cluster: str
    ip: str
    uid: str


@dataclass(slots=True, kw_only=True)
class CachedSandbox(Sandbox):
    """A Sandbox, warm or claimed, as the claimer's cache keeps it."""

    holder: VerifiedClaim | None
    """Set only for a lock that one of our keys signed for this very sandbox, owner and claim."""
    agent_plan: AgentPlan | None = None
    """Set if it has a holder, and an agent that is to be initialised."""
    size: Size | None = None
    stored_rules: str | None = None
    """They count whether or not its lock can be verified."""
    is_donor: bool = False
    """Its Pod goes to a sandbox that resumes."""
    is_partial: bool = False
    """The watcher has cut it down, so it may lack its rules."""
    audit_trail: str | None = None
    timed_pause: str | None = None
    template_labels: Mapping[str, str] | None = None
    """Those that its template gives its Pod. None if the template is not in its spec."""

    @property
    def network(self) -> NetworkRules | None:
        """Its own rules replace its pool's defaults."""
        if not self.firewall:
            return None
        return self.firewall.defaults if self.stored_rules is None else read_rules(self.stored_rules)

    @property
    def firewall_pod(self) -> FirewallPod | None:
        """Where its rules are to be in force."""
        firewall = self.firewall
        if not (firewall and firewall.pod_ip and firewall.pod_uid) or self._needs_no_rules:
            return None
        return FirewallPod(self.key.cluster, firewall.pod_ip, firewall.pod_uid)

    @property
    def lacks_firewall_pod(self) -> bool:
        """It has a Pod that runs, but no firewall is known there."""
        return self.pod_uid is not None and not (self.firewall_pod or self._needs_no_rules)

    @property
    def _needs_no_rules(self) -> bool:
        return self.is_donor or self.deleting or self.phase in FINAL_PHASES

    @property
    def in_setup(self) -> bool:
        """Locked, but not yet handed out."""
        return self.ready_by is not None

    @property
    def run_seconds(self) -> int | None:
        return self.holder.run_seconds if self.holder else None

    def locked_by(self, intent: Intent) -> bool:
        return self.holder is not None and self.holder.lock.text == intent.lock


def intent_for(sandbox: Sandbox, lock: str, lock_type: str, ready_by: float | None) -> Intent:
    where = sandbox.key._asdict()
    return Intent(
        **where, uid=sandbox.uid, version=sandbox.version, lock=lock, lock_type=lock_type, ready_by=ready_by
    )


def read_sandbox(keys: Keyring, cluster: str, obj: Json) -> CachedSandbox:
    sandbox, meta = CachedSandbox(**Sandbox.common_fields(cluster, obj), holder=None), obj["metadata"]
    annotations = meta.get("annotations", {})
    if template := obj.get("spec", {}).get("template"):
        sandbox.template_labels = _labels_of(template)
    if sandbox.firewall:
        sandbox.stored_rules, sandbox.is_partial = annotations.get(names.NETWORK_ANNOTATION), PARTIAL in obj
        sandbox.is_donor = names.RECIPIENT_ANNOTATION in annotations
    if sandbox.owner and sandbox.claim:
        claim = ClaimKey(sandbox.owner, sandbox.claim)
        if lock := keys.read_lock(annotations.get(names.LOCK_ANNOTATION, ""), sandbox.id, *claim):
            run = annotations.get(names.RUN_SECONDS_ANNOTATION, "")
            sandbox.holder = VerifiedClaim(
                claim,
                lock,
                meta["labels"],
                without_reserved(annotations),
                int(run) if run.isdecimal() and len(run) < 10 else None,
                annotations.get(names.FIRST_IMAGE_ANNOTATION),
                revocation=annotations.get(names.REVOCATION_ANNOTATION),
                snapshot=annotations.get(names.SNAPSHOT_ANNOTATION),
                forked_from=annotations.get(names.FORKED_FROM_ANNOTATION),
            )
            sandbox.audit_trail = annotations.get(names.AUDIT_ANNOTATION)
            sandbox.timed_pause = annotations.get(names.TIMED_PAUSE_ANNOTATION)
            if sandbox.runs_agent:
                plan = AgentPlan.read(annotations.get(names.AGENT_SETUP_ANNOTATION))
                sandbox.agent_plan, sandbox.size = None if plan.skip else plan, size_of(obj["spec"])
    return sandbox


def _labels_of(template: Json) -> Mapping[str, str]:
    """A template has no schema, so these may be anything."""
    meta = template.get("metadata")
    labels = meta.get("labels") if isinstance(meta, dict) else None
    return _shared(tuple((key, str(labels[key])) for key in labels) if isinstance(labels, dict) else ())


@lru_cache(maxsize=1024)
def _shared(labels: tuple[tuple[str, str], ...]) -> Mapping[str, str]:
    return without_reserved(dict(labels))

"""What the proxy enforces, and what it tells the sharder."""

import secrets

import structlog

from sandfleet.messages.labels import Selector
from sandfleet.messages.shards import Order, Report, ShardSpec
from sandfleet.runtime.telemetry.health import StartError
from sandfleet.shard_proxy.settings import ProxySettings
from sandfleet.shard_proxy.state import StateDirectory

MAX_IDENTITY_CHARS = 1024

log = structlog.get_logger()


def after_receiving(report: Report, spec: ShardSpec) -> Report:
    """Only the first spec is loaded: the operator's caches were filled under it."""
    current, reason = report.current, None
    if current is None:
        reason = _flaw_of(spec)
        current = None if reason else spec
    elif (current.shard, current.hash) != (spec.shard, spec.hash):
        change = "its spec has changed" if current.shard == spec.shard else f"it now belongs to {spec.shard}"
        reason = f"the operator has run as {current.shard} and {change}, so it must restart"
    return report.model_copy(update={"expected_hash": spec.hash, "current": current, "unload_reason": reason})


def _flaw_of(spec: ShardSpec) -> str | None:
    try:
        for limit in spec.limits:
            Selector.parse(limit.selector)
    except ValueError as error:
        return f"a selector of {spec.shard} is invalid: {error}"
    return None


class ProxyReplica:
    """Nothing is enforced or reported before it is on disk."""

    def __init__(self, settings: ProxySettings, directory: StateDirectory) -> None:
        self._directory = directory
        fresh = Report(
            namespace=settings.namespace,
            member=settings.replica,
            incarnation=secrets.token_hex(8),
            pod_uid=settings.pod_uid,
            config=settings.sharding_config,
            ordinal=settings.shard_ordinal,
        )
        kept = directory.load() or fresh
        if (kept.namespace, kept.member, kept.pod_uid) != (fresh.namespace, fresh.member, fresh.pod_uid):
            raise StartError(
                f"{settings.state_dir} holds the spec of another replica, {kept.namespace}/{kept.member}"
            )
        directory.save(kept)
        self.report = kept
        self.obstacle: str | None = None
        """Why the sharder's last answer brought no spec into force."""

    @property
    def spec(self) -> ShardSpec | None:
        return self.report.current

    def obey(self, order: Order) -> None:
        self.obstacle = order.reason
        if order.spec and self._change(after_receiving(self.report, order.spec)):
            about = {"shard": order.spec.shard, "hash": order.spec.hash}
            if self.report.unload_reason:
                log.warning("spec not loaded", reason=self.report.unload_reason, **about)
            else:
                log.info("enforcing a spec", **about)
        self.obstacle = self.obstacle or self.report.unload_reason

    def competes_as(self, identity: str) -> bool:
        """Whether that is news."""
        return self._change(self.report.model_copy(update={"identity": identity[:MAX_IDENTITY_CHARS]}))

    def _change(self, report: Report) -> bool:
        if report == self.report:
            return False
        try:
            self._directory.save(report)
        except OSError as error:
            # The next order or lock write tries again, and the operator is served meanwhile.
            self.obstacle = f"cannot save the spec: {error}"
            log.error("cannot save the spec", error=str(error))
            return False
        self.report = report
        return True

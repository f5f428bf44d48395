"""A sandbox as replies show it."""

from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.claimer.model.lifetime_patches import retained_until
from sandfleet.claimer.model.record import Record
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.model.snapshot import CachedSnapshot
from sandfleet.claimer.state.clusters import CLUSTER_REMOVED, ClusterSelection
from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.sandbox_finder import SandboxFinder
from sandfleet.kube import HUB, Key, KubeError
from sandfleet.messages.base import moment
from sandfleet.messages.labels import without_reserved
from sandfleet.messages.network import NetworkRules
from sandfleet.messages.replies import Kept, SandboxInfo, State
from sandfleet.resources.keys.revocation import CLOSED
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.sandboxes.network_rules import read_signatures, signed_text
from sandfleet.resources.sandboxes.pauses import PauseStep
from sandfleet.resources.sandboxes.sandbox import as_ended
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.clusters.link_watch import NO_LINK


@dataclass(frozen=True)
class SandboxPresenter:
    """Describes sandboxes, with their URLs and tokens."""

    keys: Keyring
    gateway_url: str
    preview_domain: str | None
    owners: Owners
    clusters: ClusterSelection
    finder: SandboxFinder
    checkpoints: Cache[CachedSnapshot]
    now: Callable[[], float]

    def describe(self, sandbox: CachedSandbox, *, with_token: bool = True) -> SandboxInfo:
        """With the token, for its owner's eyes only."""
        now, holder = self.now(), sandbox.holder
        info = sandbox.ending(now, "deleted") if sandbox.state(now) is State.ENDED else sandbox.summary(now)
        if info.state != State.ENDED:
            if sandbox.awaits_retention:  # What `PauseTimer` is about to write.
                info.expires_at = moment(retained_until(sandbox, self.owners.policy(info.owner), now))
            if sandbox.in_setup:
                info.state, info.ip, info.expires_at = State.STARTING, None, None
            elif holder and with_token and (generation := sandbox.token_generation) != CLOSED:
                info.url = f"{self.gateway_url}/sandboxes/{sandbox.id}"
                info.token = self.keys.token(sandbox.id, holder.lock.key_id, generation)
                if sandbox.previews:
                    info.preview_domain = self.preview_domain
                    info.preview_token = self.keys.preview_token(sandbox.id, holder.lock.key_id, generation)
            if saved_bytes := self._bytes_saved_so_far(sandbox):
                info.message = f"saving its files, {saved_bytes / 1e6:,.1f} MB so far"
            if self.clusters.is_unreachable(sandbox.key.cluster):
                why = f": {NO_LINK}" if self.clusters.lacks_link(sandbox.key.cluster) else ""
                info.message = f"its cluster {sandbox.key.cluster} does not answer{why}"
                if info.state != State.PAUSED:  # Nothing reaches it without a resume.
                    info.state = State.UNREACHABLE
        if holder:
            info.labels, info.annotations = without_reserved(holder.labels), holder.annotations
            info.size, info.network = sandbox.size, self._rules_of(sandbox)
            if holder.snapshot:
                info.kept, info.forked_from = Kept(), holder.forked_from
                info.snapshot = None if holder.forked_from else holder.snapshot
        return info

    async def describe_served(self, record: Record, *, with_token: bool = True) -> SandboxInfo:
        assert record.sandbox
        try:
            sandbox = await self.finder.served_by(record)
            if sandbox and not sandbox.deleting:
                return self.describe(sandbox, with_token=with_token)
            reason = CLUSTER_REMOVED if self.clusters.has_left(record.sandbox.cluster) else "deleted"
            unknown = as_ended(record.sandbox, reason, None)
        except KubeError:
            unknown = record.sandbox.model_copy(update={"state": State.UNREACHABLE})
        return await self.finder.ending(None, record.sandbox.id) or unknown

    def _bytes_saved_so_far(self, sandbox: CachedSandbox) -> int:
        """Of a pause's first attempt. After a failure, the message must go on saying why."""
        if not (pause := sandbox.pause) or pause.step is not PauseStep.SAVING or pause.problem:
            return 0
        checkpoint = self.checkpoints.get(Key(HUB, sandbox.home_namespace, pause.checkpoint_name))
        return checkpoint.size_bytes if checkpoint else 0

    def _rules_of(self, sandbox: CachedSandbox) -> NetworkRules | None:
        """Without headers that somebody else has written."""
        rules, holder = sandbox.network, sandbox.holder
        if not (rules and rules.has_headers):
            return rules
        text, signature = signed_text(rules, sandbox.id), read_signatures(sandbox.stored_rules).by_lock_key
        if holder and self.keys.is_signed_like(holder.lock.text, text, signature):
            return rules
        return rules.model_copy(update={"rules": None})

"""The claimer's writes to Sandboxes."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.bus import Bus, BusError
from sandfleet.claimer.audit.sandboxes import SandboxAudit
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.state.peers import Peers, SandboxDeleted, SandboxWritten
from sandfleet.claimer.state.unstored import Endings, is_stored
from sandfleet.kube import Conflict, Json, Key, Kube, KubeError, NotFound
from sandfleet.messages import subjects
from sandfleet.messages.actors import SANDFLEET, Actor
from sandfleet.resources import names
from sandfleet.resources.sandboxes.ports import has_port_options
from sandfleet.resources.sandboxes.sandbox import sandbox_id
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.sandboxes.endings import doubt_ending

# How long a release waits for the first gateway to confirm it, so that the reply does not overtake the news.
GATEWAY_SECONDS = 0.1


@dataclass(frozen=True)
class SandboxWriter:
    """Tells the other claimers of each write before it returns, so that the caller's next request sees the
    write on whichever claimer it lands. The watcher brings the same news a little later."""

    kube: Callable[[str], Kube]
    bus: Bus
    cache: Cache[CachedSandbox]
    peers: Peers
    endings: Endings
    now: Callable[[], float]
    audit: SandboxAudit | None = None

    async def write(
        self, key: Key, version: int, patch: Json, actor: Actor = SANDFLEET
    ) -> CachedSandbox | None:
        """None if the sandbox has left that version. For a lock, this guard is what decides G1."""
        if self.audit and (sandbox := self.cache.get(key)) and sandbox.version == version:
            patch = self.audit.noting(patch, sandbox, actor)
        try:
            written = await self.kube(key.cluster).patch(names.SANDBOXES, *key[1:], patch, version=version)
        except (Conflict, NotFound):
            return None
        written["metadata"].pop("managedFields", None)
        await self.peers.tell(SandboxWritten(cluster=key.cluster, obj=written))
        if has_port_options(patch.get("metadata", {}).get("annotations", {})):
            # The owner's first request may reach a gateway before the route that holds these does.
            locked = sandbox_id(key.cluster, written["metadata"]["uid"])
            await self.bus.publish_best_effort(subjects.PORT_OPTIONS, locked.encode())
        return self.cache.apply_response(key.cluster, written)

    async def end(
        self, sandbox: CachedSandbox, reason: str, message: str | None = None, actor: Actor | None = None
    ) -> bool:
        """Whether this call deleted it."""
        if sandbox.deleting:
            return False
        if self.audit:
            await self.audit.wait_for_trail(sandbox)
        # First, or a claimer that sees the deletion would note it as one that nobody asked for.
        ended = sandbox.ending(self.now(), reason, message)
        if ended.reason == reason:
            ended.ended_by = actor
        is_noted = await self.endings.note(ended)
        if is_noted and ended.id not in self.endings.unstored:
            self.endings.being_deleted.add(ended.id)
        try:
            deleted = await self.cache.remove(sandbox, unchanged=False)
        except KubeError:
            await self.endings.withdraw(ended.id)
            if is_noted:
                await is_stored(doubt_ending(self.bus, ended))
            raise
        finally:
            self.endings.being_deleted.discard(ended.id)
        if deleted:
            if self.audit:
                self.audit.ended(ended)
            await self.peers.tell(SandboxDeleted(sandbox_id=sandbox.id))
            # E2B's callers ask the gateway whether it runs, sooner than its route ends.
            if sandbox.runs_agent:
                with contextlib.suppress(BusError):
                    await self.bus.request(subjects.ENDED, sandbox.id.encode(), timeout=GATEWAY_SECONDS)
        return deleted

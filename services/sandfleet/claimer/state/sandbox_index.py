"""The cached sandboxes, by id, claim, owner and pool."""

import contextlib

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.state.peers import SandboxDeleted, SandboxWritten
from sandfleet.kube import Key, KubeError
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import KeyedEvents
from sandfleet.runtime.tasks import Spawn


class SandboxIndex:
    """Looks sandboxes up in the cache, which includes what other claimers have just written."""

    def __init__(self, cache: Cache[CachedSandbox], spawn: Spawn) -> None:
        self._spawn = spawn
        self.cache = cache
        self.changes: KeyedEvents[Key] = KeyedEvents()
        self.by_id = cache.index(lambda sandbox: sandbox.id)
        self.by_claim = cache.index(lambda sandbox: sandbox.holder and sandbox.holder.claim)
        self.by_owner = cache.index(lambda sandbox: sandbox.holder and sandbox.owner)
        self.by_pool = cache.index(
            lambda s: Key(*s.key[:2], s.pool) if s.holder and s.phase not in FINAL_PHASES else None
        )
        self._hidden: set[str] = set()

    def all_held(self, owner: str) -> list[CachedSandbox]:
        return [sandbox for sandbox in self.by_owner[owner] if sandbox.id not in self._hidden]

    def hide(self, sandbox: CachedSandbox) -> None:
        """Leaves the sandbox out of `all_held` for as long as it exists."""
        self._hidden.add(sandbox.id)

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if old and not (new and new.uid == old.uid):
            self._hidden.discard(old.id)
        if sandbox := new or old:
            self.changes.notify(sandbox.key)

    def on_written_by_peer(self, news: SandboxWritten) -> None:
        """A cache keeps the first copy of a version, so a cut-down copy would shadow the real object."""
        if "kind" in news.obj:
            self.cache.apply_response(news.cluster, news.obj)
        else:
            self._spawn(self._fetch(Key.of(news.cluster, news.obj)))

    def on_deleted_by_peer(self, news: SandboxDeleted) -> None:
        if sandbox := self.by_id.first(news.sandbox_id):
            self.cache.forget(sandbox)

    async def _fetch(self, key: Key) -> None:
        with contextlib.suppress(KubeError):  # The watcher brings it too.
            await self.cache.get_live_json(key)

"""Sets a sandbox's times after a pause or a resume that the pod keeper or kubectl made."""

from sandfleet.claimer.model.lifetime_patches import follow_up_patch, needs_follow_up
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.state.owners import Owners
from sandfleet.kube import Key, clock
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.runtime import Runtime

WORKERS = 4


class PauseTimer:
    """A pause's retention depends on the owner's policy, which only the claimers know."""

    def __init__(
        self, runtime: Runtime[ClaimerSettings], cache: Cache[CachedSandbox], owners: Owners
    ) -> None:
        self._cache = cache
        self._owners = owners
        self.loop = runtime.reconciler(
            self._reconcile,
            name="pauses",
            keys=lambda: [s.key for s in cache.values() if needs_follow_up(s)],
            workers=WORKERS,
        )

    def on_sandbox_change(self, _: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if new and needs_follow_up(new):
            self.loop.enqueue(new.key)

    async def _reconcile(self, key: Key) -> None:
        sandbox = self._cache.get(key)
        if sandbox and sandbox.owner and needs_follow_up(sandbox):
            await self._cache.write(
                sandbox, follow_up_patch(sandbox, self._owners.policy(sandbox.owner), clock.now())
            )

"""Sets a sandbox's times after a pause or a resume that the pod keeper or kubectl made."""

from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.claimer.model.lifetime_patches import follow_up_patch, needs_follow_up
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.state.owners import Owners
from sandfleet.claimer.state.sandbox_writer import SandboxWriter
from sandfleet.kube import Key
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import Signal


@dataclass(eq=False)
class PauseTimer:
    """A pause's retention depends on the owner's policy, which only the claimers know."""

    cache: Cache[CachedSandbox]
    writer: SandboxWriter
    owners: Owners
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self.due: Signal[[Key]] = Signal()

    def keys(self) -> list[Key]:
        return [sandbox.key for sandbox in self.cache.values() if needs_follow_up(sandbox)]

    def on_sandbox_change(self, _: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if new and needs_follow_up(new):
            self.due.emit(new.key)

    async def reconcile(self, key: Key) -> None:
        sandbox = self.cache.get(key)
        if sandbox and sandbox.owner and needs_follow_up(sandbox):
            policy = self.owners.policy(sandbox.owner)
            await self.writer.write(key, sandbox.version, follow_up_patch(sandbox, policy, self.now()))

"""The reconciler that configures each new Pod's firewall, and follows every later change."""

import random
from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.claimer.network.pusher import Pusher
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.egress.caller import FirewallError, FirewallRefused
from sandfleet.kube import Key, KubeError
from sandfleet.messages.errors import Code
from sandfleet.resources.sandboxes.sandbox import FROZEN
from sandfleet.runtime.signals import Signal
from sandfleet.runtime.telemetry.event_stream import Events

# The claimer that locks a sandbox pushes to it. The others step in if it has died.
CLAIM_SECONDS = 1
# For what no cache announces, such as sealing keys that were restored.
VERIFY_SECONDS = 300
# A Pod waits for its first push, so the next try comes after this share of the time that a fault has lasted.
RETRY_SHARE, LONGEST_RETRY_SECONDS = 0.1, 30
FIRST_RETRY_SECONDS, REFUSED_SECONDS = 0.03, 5
# A node's reboot empties a firewall's memory, and its Pod is then not ready until the next push.
UNREADY_SECONDS = 2
REPORT_AFTER_SECONDS = 30


@dataclass
class _Watch:
    verify_at: float = 0
    unready_since: float | None = None
    failing_since: float | None = None
    is_reported: bool = False


@dataclass(eq=False)
class FirewallKeeper:
    """Every replica keeps every firewall. One that finds another's push in force sends nothing."""

    index: SandboxIndex
    pusher: Pusher
    events: Events
    now: Callable[[], float]

    def __post_init__(self) -> None:
        self.due: Signal[[Key]] = Signal()
        self.due_within: Signal[[Key, float]] = Signal()
        self._watches: dict[Key, _Watch] = {}

    def keys(self) -> list[Key]:
        return [sandbox.key for sandbox in self.index.cache.values() if sandbox.firewall_pod]

    def review_all(self) -> None:
        """After a change that may concern any sandbox. Those that it does not concern cost no call."""
        for key in self.keys():
            self.due.emit(key)

    def review_owner(self, owner: str) -> None:
        for sandbox in self.index.by_owner[owner]:
            if sandbox.firewall_pod:
                self.due.emit(sandbox.key)

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        pod = new and new.firewall_pod
        if old and old.firewall_pod != pod:
            self._watches.pop(old.key, None)
        if not (new and pod):
            return
        # A claim's image starts without waiting for its setup.
        if old and (old.firewall_pod, old.images) == (pod, new.images) and not old.handed_out and new.locked:
            self.due_within.emit(new.key, CLAIM_SECONDS)
        else:
            self.due.emit(new.key)

    async def reconcile(self, key: Key) -> float | None:
        sandbox = self.index.cache.get(key)
        if not (sandbox and sandbox.firewall_pod):
            return None
        watch, is_up = self._watches.setdefault(key, _Watch()), sandbox.ready or sandbox.reason == FROZEN
        verify = not is_up or self.now() >= watch.verify_at
        try:
            await self.pusher.push(sandbox, verify=verify)
        except (FirewallError, KubeError) as error:
            return self._after_failure(sandbox, watch, error)
        watch.failing_since, watch.is_reported = None, False
        if verify:
            watch.verify_at = self.now() + VERIFY_SECONDS * random.uniform(0.5, 1)
        if is_up:
            watch.unready_since = None
            return watch.verify_at
        watch.unready_since = watch.unready_since or self.now()
        return self._again_at(watch.unready_since, UNREADY_SECONDS)

    def _after_failure(self, sandbox: CachedSandbox, watch: _Watch, error: Exception) -> float:
        now, is_refused = self.now(), isinstance(error, FirewallRefused)
        watch.failing_since = watch.failing_since or now
        lasted = now - watch.failing_since
        if not watch.is_reported and (is_refused or lasted > REPORT_AFTER_SECONDS):
            watch.is_reported = True
            message = f"the firewall of {sandbox.key.name} cannot be given its rules: {error}"
            code = Code.SETUP_FAILED if is_refused else Code.UNAVAILABLE
            self.events.emit("firewall_failed", message, reason=code, **sandbox.about())
        return self._again_at(watch.failing_since, REFUSED_SECONDS if is_refused else FIRST_RETRY_SECONDS)

    def _again_at(self, since: float, shortest: float) -> float:
        now = self.now()
        return now + min(max((now - since) * RETRY_SHARE, shortest), LONGEST_RETRY_SECONDS)

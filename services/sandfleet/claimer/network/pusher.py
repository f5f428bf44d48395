"""Puts a sandbox's rules in force in its Pod."""

import asyncio
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from sandfleet.claimer.model.sandbox import CachedSandbox, FirewallPod
from sandfleet.claimer.network.configuration import SANDBOX_VERSION, Layers, authority_scope, is_covered
from sandfleet.claimer.network.sources import Sources
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.egress.caller import FirewallConnection, FirewallError, FirewallRefused
from sandfleet.egress.wire import Push, Status
from sandfleet.kube import KubeError
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.keys.agent_keys import AgentKeys
from sandfleet.runtime.backoff import backoff_seconds
from sandfleet.runtime.sandboxes.pod_dialer import PodDialer
from sandfleet.runtime.signals import KeyedLocks, Signal

FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.02, 0.5
# Each lost round means that another claimer has pushed.
REPLACE_ROUNDS = 5


class InForce(NamedTuple):
    """What this replica last confirmed in a sandbox's Pod."""

    status: Status
    digest: bytes | None
    """Of its layers. None if another claimer pushed them, from later versions than this one has seen."""


@dataclass(eq=False)
class Pusher:
    """Any number of claimers may push to one firewall, which refuses what is older than it has.

    A sandbox without a firewall, or without a Pod, needs nothing: a new Pod starts closed, and its first push
    is made from a version of the Sandbox that shows that Pod.
    """

    index: SandboxIndex
    sources: Sources
    keys: AgentKeys
    dialer: PodDialer

    def __post_init__(self) -> None:
        self.outcome_changed: Signal[[CachedSandbox]] = Signal()
        self._in_force: dict[str, InForce] = {}
        self._problems: dict[str, str] = {}
        self._locks: KeyedLocks[str] = KeyedLocks()

    def in_force(self, sandbox: CachedSandbox) -> InForce | None:
        known, pod = self._in_force.get(sandbox.id), sandbox.firewall_pod
        return known if known and pod and known.status["podUid"] == pod.uid else None

    def problem(self, sandbox: CachedSandbox) -> str | None:
        """Why this replica's last push failed."""
        return self._problems.get(sandbox.id)

    def on_sandbox_change(self, old: CachedSandbox | None, new: CachedSandbox | None) -> None:
        if old and old.firewall and not (new and (new.id, new.firewall_pod) == (old.id, old.firewall_pod)):
            self._in_force.pop(old.id, None)
            self._problems.pop(old.id, None)

    async def enforce(self, sandbox: CachedSandbox, seconds: float, *, is_new: bool = True) -> None:
        """Returns once the rules of this version of the sandbox, or of a later one, are in force.

        It tries for that long, and then raises `timeout`. It raises `setup_failed` if trying cannot help.
        Without `is_new`, no claimer can have pushed other rules since this one did, so its memory is trusted.
        """
        if not sandbox.firewall:
            return None
        why = "the firewall does not answer"
        try:
            async with asyncio.timeout(seconds):
                for tries in itertools.count():
                    try:
                        return await self.push(sandbox, is_new=is_new)
                    except FirewallRefused as error:
                        raise SandfleetError(Code.SETUP_FAILED, _not_in_force(error)) from error
                    except (FirewallError, KubeError) as error:
                        why = str(error)
                    await asyncio.sleep(pause_after(tries))
        except TimeoutError:
            raise SandfleetError(Code.TIMEOUT, _not_in_force(why)) from None

    async def push(self, sandbox: CachedSandbox, *, is_new: bool = False, verify: bool = False) -> None:
        """One try. With `verify` it asks the firewall whether that still has what this replica remembers."""
        async with self._locks[sandbox.id]:
            before = self._in_force.get(sandbox.id), self.problem(sandbox)
            try:
                await self._push(await self._latest(sandbox), is_new=is_new, verify=verify)
                self._problems.pop(sandbox.id, None)
            except (FirewallError, KubeError) as error:
                self._problems[sandbox.id] = str(error)
                raise
            finally:
                if not (latest := self.index.by_id.first(sandbox.id)):
                    self.on_sandbox_change(sandbox, None)
                elif before != (self._in_force.get(sandbox.id), self.problem(sandbox)):
                    self.outcome_changed.emit(latest)

    async def _push(self, sandbox: CachedSandbox | None, *, is_new: bool, verify: bool) -> None:
        if not (sandbox and (pod := sandbox.firewall_pod)):
            if sandbox and sandbox.lacks_firewall_pod:
                raise FirewallError("its status does not show where its firewall is")
            return
        layers, known = await self.sources.layers(sandbox, live=False), self.in_force(sandbox)
        is_known = known is not None and known.digest == layers.digest and not is_new
        if is_known and not verify:
            return
        self._in_force.pop(sandbox.id, None)  # A push whose answer is lost may have been taken.
        try:
            await self._configure(sandbox, pod, layers, known if is_known else None)
        except FirewallRefused as error:
            await self._close(sandbox, pod, layers)
            raise FirewallRefused(f"{error}. It allows nothing until that is put right") from error

    async def _configure(
        self, sandbox: CachedSandbox, pod: FirewallPod, layers: Layers, known: InForce | None
    ) -> None:
        """`known` is an earlier push of the same layers."""
        async with self.dialer.firewall(*pod) as firewall:
            digest: bytes | None = layers.digest
            if is_covered(layers.stamp, firewall.status["stamp"]):
                digest = digest if layers.stamp == firewall.status["stamp"] else None
            elif not (known and known.status == firewall.status):
                digest = await self._send(firewall, sandbox, layers)
            self._in_force[sandbox.id] = InForce(firewall.status, digest)

    async def _close(self, sandbox: CachedSandbox, pod: FirewallPod, layers: Layers) -> None:
        """Otherwise rules that cannot be pushed would keep every later policy from the sandbox."""
        async with self.dialer.firewall(*pod) as firewall:
            if closed := layers.closed_in_place_of(firewall.status["stamp"]):
                configuration, revision = (
                    closed.configuration(await self._seed(sandbox)),
                    firewall.status["revision"],
                )
                push: Push = {"configuration": configuration, "stamp": closed.stamp, "replaces": revision}
                if not await firewall.push(await self.keys.signer(), push):
                    raise FirewallError("another claimer is configuring its firewall")

    async def _seed(self, sandbox: CachedSandbox) -> str:
        return (await self.keys.secret(f"authority/{authority_scope(sandbox)}")).hex()

    async def _send(
        self, firewall: FirewallConnection, sandbox: CachedSandbox, layers: Layers
    ) -> bytes | None:
        """Returns the digest of what is then in force, if that is known."""
        signer, seed, pod = await self.keys.signer(), await self._seed(sandbox), sandbox.firewall_pod
        push: Push = {"configuration": layers.configuration(seed), "stamp": layers.stamp}
        for _ in range(REPLACE_ROUNDS):
            if await firewall.push(signer, push):
                return layers.digest
            if is_covered(layers.stamp, firewall.status["stamp"]):
                return None
            # It has other sources, or a cache lags. What is read after that revision is no older than it.
            if firewall.status["stamp"].get(SANDBOX_VERSION, 0) > sandbox.version:
                live = await self.index.cache.get_live(sandbox.key)
                if not live or (live.uid, live.firewall_pod) != (sandbox.uid, pod):
                    raise FirewallError("it has let go of its Pod")
                sandbox = live
            layers = await self.sources.layers(sandbox, live=True)
            revision = firewall.status["revision"]
            push = {"configuration": layers.configuration(seed), "stamp": layers.stamp, "replaces": revision}
        raise FirewallError("other claimers keep configuring its firewall")

    async def _latest(self, sandbox: CachedSandbox) -> CachedSandbox | None:
        """None once it is gone."""
        cached = self.index.by_id.first(sandbox.id)
        if cached is None and self.index.cache.is_gone(sandbox.key, sandbox.uid):
            return None
        latest = cached if cached and cached.version > sandbox.version else sandbox
        if not latest.is_partial:
            return latest
        whole = await self.index.cache.get_live(sandbox.key)
        return whole if whole and whole.uid == sandbox.uid else None


def pause_after(tries: int) -> float:
    return backoff_seconds(tries, first=FIRST_PAUSE_SECONDS, longest=LONGEST_PAUSE_SECONDS)


def _not_in_force(why: object) -> str:
    return f"its network rules are not in force: {why}"

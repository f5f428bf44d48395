"""Finds the sandboxes that are saved and restored, in any cluster, and verifies whose they are."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from sandfleet.kube import HUB, Json, Key, clock
from sandfleet.kube.resource import PODS
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import State
from sandfleet.resources import names
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.sandboxes.checkpoint import Checkpoint
from sandfleet.resources.sandboxes.features import agent_of
from sandfleet.resources.sandboxes.network_rules import stored_rules_of
from sandfleet.resources.sandboxes.pauses import Pause, PauseStep, SavedState
from sandfleet.resources.sandboxes.preparation import PREPARING
from sandfleet.resources.sandboxes.sandbox import Sandbox, sandbox_id
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.clusters.connections import Clusters

# For the cache to hear of a new sandbox, or to load a member after a start.
LAG_SECONDS = 5
POLL_SECONDS = 0.1


@dataclass(slots=True)
class Placed:
    """What the cache keeps of a Sandbox: enough to find it."""

    key: Key
    uid: str
    version: int
    id: str
    home: tuple[str, str]
    """Its namespace in the hub, and its name."""
    pod_home: tuple[str, str] | None = None
    """The same with its Pod's name, if that is another."""
    checkpoints: tuple[Key, ...] = ()
    """Its saved state, and the one that is being made."""
    snapshot: str | None = None
    """The id of the one that its preparation restores."""

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta, key = obj["metadata"], Key.of(cluster, obj)
        mirrors = None if cluster == HUB else meta.get("annotations", {}).get(names.HOME_ANNOTATION)
        home = mirrors or key.namespace, key.name
        uid, pod_name = meta["uid"], obj.get("status", {}).get("podName")
        pod_home = (home[0], pod_name) if pod_name else None
        return cls(
            key,
            uid,
            int(meta["resourceVersion"]),
            sandbox_id(cluster, uid),
            home,
            pod_home,
            _referred_to(meta, home[0]),
            obj.get("spec", {}).get("preparation", {}).get("snapshot"),
        )


@dataclass(frozen=True)
class Running:
    """A sandbox whose agent can be called."""

    sandbox: Sandbox
    owner: str
    pod_uid: str
    image: str
    image_id: str
    network: str | None = None
    """Its network rules, in their stored form."""


class Sandboxes:
    def __init__(
        self, cache: Cache[Placed], clusters: Clusters, keys: Keyring, hosts: Callable[[], list[str]]
    ) -> None:
        self._cache = cache
        self._clusters = clusters
        self._keys = keys
        self._hosts = hosts
        self._by_id = cache.index(lambda each: each.id)
        self._by_home = cache.index(lambda each: each.home)
        self._by_pod = cache.index(lambda each: each.pod_home)

    async def source_of(self, checkpoint: Checkpoint) -> Running:
        """Only a sandbox of the Checkpoint's own namespace, and of the owner that its label names, if any."""
        key = checkpoint.pause_of or (await self._find(checkpoint)).key
        source = await self.running(key, checkpoint.asked_by, for_pause=checkpoint.pause_of is not None)
        pause = source.sandbox.pause
        asked_for = pause and Key(HUB, source.sandbox.home_namespace, pause.checkpoint_name)
        if checkpoint.pause_of and checkpoint.key != asked_for:
            raise _no_source(checkpoint)
        if checkpoint.source_id not in (None, source.sandbox.id):
            raise _no_source(checkpoint)
        if not source.sandbox.handed_out:
            raise SandfleetError(Code.WRONG_STATE, f"sandbox {source.sandbox.id} has not been handed out")
        return source

    def is_known_to_need(self, checkpoint: Checkpoint) -> bool:
        """Whether the cache shows a Sandbox that refers to the Checkpoint of its pause."""
        placed = checkpoint.pause_of and self._cache.get(checkpoint.pause_of)
        return bool(placed and checkpoint.key in placed.checkpoints)

    async def may_need(self, checkpoint: Checkpoint) -> bool:
        """Asks the API server. What a member that was removed has paused is kept until it is deleted."""
        assert checkpoint.pause_of
        cluster = checkpoint.pause_of.cluster
        if cluster != HUB and cluster not in self._hosts():
            return not checkpoint.deleting
        if cluster not in self._clusters or self._clusters.why_unreachable(cluster):
            return True
        placed = await self._cache.get_live(checkpoint.pause_of)
        return placed is not None and checkpoint.key in placed.checkpoints

    async def running(self, key: Key, owner: str | None, *, for_pause: bool = False) -> Running:
        """Asks the API server. None stands for any owner."""
        obj = await self._fetch(key)
        sandbox = Sandbox.read(key.cluster, obj) if obj else None
        if not obj or not sandbox or owner not in (None, sandbox.owner):
            raise SandfleetError(Code.NOT_FOUND, f"{owner or key.namespace} has no sandbox {key.name}")
        lock = obj["metadata"].get("annotations", {}).get(names.LOCK_ANNOTATION, "")
        if not sandbox.owner or not self._keys.read_lock(
            lock, sandbox.id, sandbox.owner, sandbox.claim or ""
        ):
            raise SandfleetError(Code.WRONG_STATE, f"sandbox {key.name} is not claimed, so it has no owner")
        if (agent := agent_of(obj["spec"])) is None:
            raise SandfleetError(Code.INVALID, f"snapshots need the agent, which pool {sandbox.pool} lacks")
        state = sandbox.state(clock.now())
        if state is State.ENDED or (state is not State.RUNNING and not for_pause):
            raise SandfleetError(Code.WRONG_STATE, f"sandbox {sandbox.id} is {state}, not running")
        return replace(await self._with_pod(sandbox, sandbox.owner, agent), network=stored_rules_of(obj))

    async def preparing(self, key: Key, checkpoint: Checkpoint) -> Running:
        """One that waits for this very snapshot. It is nobody's yet, or the snapshot's owner's."""
        obj = await self._fetch(key)
        sandbox = Sandbox.read(key.cluster, obj) if obj else None
        if not (obj and sandbox and sandbox.preparation and sandbox.reason == PREPARING and checkpoint.owner):
            raise SandfleetError(Code.UNAVAILABLE, f"sandbox {key.name} is not being prepared")
        if (
            sandbox.preparation.snapshot != checkpoint.id
            or sandbox.home_namespace != checkpoint.key.namespace
            or sandbox.owner not in (None, checkpoint.owner)
        ):
            message = f"{checkpoint.id} is not of the namespace, owner and preparation of {key.name}"
            raise SandfleetError(Code.FORBIDDEN, message)
        return await self._with_pod(sandbox, checkpoint.owner, agent_of(obj["spec"]) or {})

    async def _fetch(self, key: Key) -> Json | None:
        if key.cluster not in self._clusters:
            raise SandfleetError(Code.UNAVAILABLE, f"the snapshot keeper is not connected to {key.cluster}")
        if why := self._clusters.why_unreachable(key.cluster):
            raise SandfleetError(Code.UNAVAILABLE, f"the sandbox's cluster, {key.cluster}, is away: {why}")
        return await self._cache.get_live_json(key)

    async def _with_pod(self, sandbox: Sandbox, owner: str, agent: Json) -> Running:
        pod = await self._clusters.kube(sandbox.key.cluster).get(PODS, *sandbox.pod_key[1:])
        if not pod or not sandbox.ip or pod["metadata"]["uid"] != sandbox.pod_uid:
            raise SandfleetError(Code.UNAVAILABLE, f"sandbox {sandbox.id} has lost its Pod")
        uid, image = pod["metadata"]["uid"], _image_of(pod, agent)
        return Running(sandbox, owner, uid, *image)

    async def _find(self, checkpoint: Checkpoint) -> Placed:
        give_up_at = time.monotonic() + LAG_SECONDS
        while not (found := self._candidates(checkpoint)) and time.monotonic() < give_up_at:
            await asyncio.sleep(POLL_SECONDS)
        if len(found) > 1:
            places = " and ".join(sorted(each.key.cluster for each in found))
            raise SandfleetError(Code.INVALID, f"{places} have a sandbox of that name: give sandboxId")
        if found:
            return found[0]
        if silent := [name for name in (HUB, *self._hosts()) if not self._cache.fresh(name)]:
            raise SandfleetError(
                Code.UNAVAILABLE, f"the sandbox may be in {silent[0]}, which cannot be listed"
            )
        raise _no_source(checkpoint)

    def _candidates(self, checkpoint: Checkpoint) -> list[Placed]:
        namespace, name = checkpoint.key.namespace, checkpoint.source_name
        if not checkpoint.source_id:
            return self._by_home[namespace, name] or self._by_pod[namespace, name]
        found = self._by_id[checkpoint.source_id]
        return [each for each in found if (namespace, name or each.key.name) in (each.home, each.pod_home)]


def _referred_to(meta: Json, namespace: str) -> tuple[Key, ...]:
    pause, saved = Pause.read(annotations := meta.get("annotations", {})), SavedState.read(annotations)
    being_made = pause.checkpoint_name if pause and pause.step is PauseStep.SAVING else None
    return tuple(Key(HUB, namespace, name) for name in (being_made, saved and saved.name) if name)


def _no_source(checkpoint: Checkpoint) -> SandfleetError:
    source = checkpoint.source_id or checkpoint.source_name
    return SandfleetError(Code.NOT_FOUND, f"namespace {checkpoint.key.namespace} has no sandbox {source}")


def _image_of(pod: Json, agent: Json) -> tuple[str, str]:
    """The image and the image id of the container that runs the agent."""
    containers = pod["spec"]["containers"]
    container = next((each for each in containers if each["name"] == agent.get("container")), containers[0])
    ids = {each["name"]: each.get("imageID", "") for each in pod["status"].get("containerStatuses", ())}
    return container["image"], ids.get(container["name"], "").removeprefix("docker-pullable://")

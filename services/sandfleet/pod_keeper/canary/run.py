"""One run of the canary in one namespace."""

import asyncio
import contextlib
import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from sandfleet.kube import Conflict, Forbidden, Json, Kube, KubeError, NotFound
from sandfleet.kube.resource import FINAL_PHASES, NETWORK_POLICIES, PODS
from sandfleet.pod_keeper.canary import manifests, program
from sandfleet.pod_keeper.injection import resources_like
from sandfleet.pod_keeper.pod_faults import fault_of
from sandfleet.resources import names
from sandfleet.resources.sandboxes.sandbox import START_FAILED
from sandfleet.resources.sandboxes.templates import containers_of

FIRST_POLL_SECONDS = 0.1
MAX_POLL_SECONDS = 2
CLEAN_UP_SECONDS = 3

T = TypeVar("T")


class Inconclusive(Exception):
    """The run shows nothing about the policy."""


class OutOfQuota(Inconclusive):
    """The namespace has no room for the canary's Pods."""


@dataclass
class Run:
    kube: Kube
    policy: Json
    """The one to test."""
    image: str
    sandbox: Json
    """The Pod template of one of the namespace's sandboxes."""
    on_wait: Callable[[str], None]
    """Is told what a Pod waits for, such as a node."""
    _deadline: float = field(default_factory=lambda: time.monotonic() + manifests.RUN_SECONDS)

    @property
    def _namespace(self) -> str:
        return str(self.policy["metadata"]["namespace"])

    async def is_enforced(self) -> bool:
        """Raises `Inconclusive`."""
        if not self.image:
            raise Inconclusive("it needs the pod keeper's --agent-image, set to Sandfleet's sandbox image")
        try:
            await self._remove_pods()
            await self._ensure_policy()
            outcome = await self._probe()
        except KubeError as error:
            raise (OutOfQuota if _exceeds_quota(error) else Inconclusive)(
                _without_suffix(str(error))
            ) from error
        finally:
            with contextlib.suppress(KubeError, TimeoutError):  # The next run or sweep finds what is left.
                await asyncio.wait_for(self._remove_pods(), CLEAN_UP_SECONDS)
        if outcome == program.UNREACHABLE:
            raise Inconclusive(f"its probe did not reach its listener's port {manifests.ALLOWED_PORT}")
        return outcome == program.ENFORCED

    async def _probe(self) -> str:
        given = (self.policy, self.image, self.sandbox.get("spec", {}))
        listener = await self._create(lambda size: manifests.listener_pod(*given, size))
        address = await self._wait_for(listener, _running_at)
        probe = await self._create(lambda size: manifests.probe_pod(*given, size, address))
        outcome = await self._wait_for(probe, _outcome_of)
        await self._wait_for(listener, _running_at)  # Or its address may have been another Pod's by then.
        return outcome

    async def _ensure_policy(self) -> None:
        spec = manifests.policy_spec()
        present = await self.kube.get(NETWORK_POLICIES, self._namespace, manifests.NAME)
        if present is None:
            labels = {names.MANAGED_BY_LABEL: names.MANAGER}
            meta = manifests.place_under(self.policy) | {"name": manifests.NAME, "labels": labels}
            await self.kube.create(NETWORK_POLICIES, {"metadata": meta, "spec": spec})
        elif present["spec"] != spec:
            version = int(present["metadata"]["resourceVersion"])
            fields = {"spec": spec}
            await self.kube.set_fields(NETWORK_POLICIES, self._namespace, manifests.NAME, version, fields)

    async def _create(self, pod_with: Callable[[Json], Json]) -> Json:
        """A LimitRange may refuse so small a Pod, and must take one of a sandbox's size."""
        try:
            return await self.kube.create(PODS, pod_with(manifests.SMALL))
        except Forbidden as error:
            if _exceeds_quota(error):
                raise
        container = next(iter(containers_of(self.sandbox)), {})
        return await self.kube.create(PODS, pod_with(resources_like(container)))

    async def _wait_for(self, pod: Json, read: Callable[[Json], T | None]) -> T:
        name, role = pod["metadata"]["name"], pod["metadata"]["labels"][manifests.LABEL]
        pause = FIRST_POLL_SECONDS
        while True:
            now = await self.kube.get(PODS, self._namespace, name)
            if now is None or "deletionTimestamp" in now["metadata"]:
                raise Inconclusive(f"its {role} was deleted")
            if (found := read(now["status"])) is not None:
                return found
            reason, message = fault_of(now["status"])
            if reason == START_FAILED or now["status"].get("phase") in FINAL_PHASES:
                raise Inconclusive(f"its {role} failed: {message or 'it ended without a result'}")
            if time.monotonic() > self._deadline:
                late = f"its {role} took more than {manifests.RUN_SECONDS} s"
                raise Inconclusive(f"{late}: {message}" if message else late)
            if message:  # The Pod stays, since that is what makes a cluster add a node.
                self.on_wait(f"its {role} waits: {reason}: {message}")
            await asyncio.sleep(pause)
            pause = min(pause * 1.1, MAX_POLL_SECONDS)

    async def _remove_pods(self) -> None:
        async for pod in self.kube.items(PODS, self._namespace, labels=manifests.LABEL):
            await remove(self.kube, pod)


async def remove(kube: Kube, pod: Json) -> None:
    """At once, which frees its share of a quota."""
    meta = pod["metadata"]
    with contextlib.suppress(NotFound, Conflict):
        await kube.delete(PODS, meta["namespace"], meta["name"], uid=meta["uid"], grace_seconds=0)


def _without_suffix(cause: str) -> str:
    """A Pod's random name would have every try rewrite the status of each sandbox that waits."""
    return re.sub(rf"({manifests.NAME}-[a-z]+)-[a-z0-9]{{5}}", r"\1", cause)


def _exceeds_quota(error: KubeError) -> bool:
    return isinstance(error, Forbidden) and "exceeded quota" in str(error)


def _running_at(status: Json) -> str | None:
    return status.get("podIP") if status.get("phase") == "Running" else None


def _outcome_of(status: Json) -> str | None:
    """An exit code would not do: a node that runs nothing may report a success."""
    for container in status.get("containerStatuses", ()):
        said = container.get("state", {}).get("terminated", {}).get("message")
        if container["name"] == manifests.PROBE and said in (
            program.ENFORCED,
            program.OPEN,
            program.UNREACHABLE,
        ):
            return str(said)
    return None

"""Whether the pool of a template gets the firewall."""

import time

from sandfleet.egress.pod import CONTAINER
from sandfleet.kube import Forbidden, Json, Rejected
from sandfleet.kube.resource import PODS
from sandfleet.resources import names
from sandfleet.resources.fleet import offloading
from sandfleet.resources.sandboxes.firewall_needs import SIDECAR_SECURITY
from sandfleet.runtime.signals import KeyedLocks
from sandfleet.template_builder.policy import Policy
from sandfleet.template_builder.state import State

REMEMBERED_SECONDS = 10

_Place = tuple[str, str | None]
"""A namespace and a runtime class."""


class FirewallAdmission:
    def __init__(self, state: State) -> None:
        self._state = state
        self._answers: dict[_Place, tuple[float, bool]] = {}
        self._locks: KeyedLocks[_Place] = KeyedLocks()

    async def admits(self, namespace: str, pod: Json, policy: Policy) -> bool:
        """Whether that Pod could run with the firewall. Raises `KubeError`."""
        if not self._state.settings.firewall:
            return False
        place = (namespace, pod.get("runtimeClassName"))
        async with self._locks[place]:
            now = time.monotonic()
            self._answers = {each: answer for each, answer in self._answers.items() if answer[0] > now}
            if place in self._answers:
                return self._answers[place][1]
            is_admitted = await self._is_vouched_for(place, policy) and await self._passes(namespace, pod)
            self._answers[place] = (now + REMEMBERED_SECONDS, is_admitted)
            return is_admitted

    async def _is_vouched_for(self, place: _Place, policy: Policy) -> bool:
        """No dry run shows that a runtime has no nftables, or what a member admits. A pool of the
        administrator's with the firewall does."""
        state, (namespace, runtime_class) = self._state, place
        is_isolating = runtime_class in policy.isolating_runtime_classes
        for pool in state.provided_in[namespace]:
            has_firewall = "firewall" in pool.spec or "firewall" in state.template_spec_of(pool)
            is_alike = not is_isolating or state.pod_of(pool).get("runtimeClassName") == runtime_class
            if has_firewall and is_alike:
                return True
        return not is_isolating and not await state.hub.get(names.OFFLOADINGS, namespace, offloading.NAME)

    async def _passes(self, namespace: str, pod: Json) -> bool:
        """A Pod that is refused without the firewall too has another fault, which its pool will name."""
        main = pod["containers"][0]
        sidecar = {name: main[name] for name in ("image", "resources") if name in main}
        sidecar |= {"name": CONTAINER, "restartPolicy": "Always", "securityContext": SIDECAR_SECURITY}
        refusal = await self._refusal(namespace, pod | {"initContainers": [sidecar]})
        return refusal is None or (CONTAINER not in refusal and bool(await self._refusal(namespace, pod)))

    async def _refusal(self, namespace: str, pod: Json) -> str | None:
        labels = {names.MANAGED_BY_LABEL: names.MANAGER}  # Our webhooks skip it, as they do a sandbox.
        trial = {"metadata": {"generateName": "trial-", "labels": labels}, "spec": pod}
        try:
            await self._state.hub.call("POST", PODS.path(namespace), trial, query={"dryRun": "All"})
        except (Forbidden, Rejected) as error:
            # A quota is asked last, and has room again later.
            return None if " quota" in str(error) else str(error)
        return None

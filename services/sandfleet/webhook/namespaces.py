"""Labels a namespace before its offloading is stored, so that no Pod which follows can miss the webhook."""

import asyncio
import contextlib
from typing import NoReturn

import structlog

from sandfleet.kube import HUB, Conflict, Json, Kube, KubeError, NotFound, clock
from sandfleet.kube.resource import NAMESPACES
from sandfleet.resources.fleet.offloading import (
    NAME,
    SCHEDULING_ADVICE,
    SCHEDULING_LABEL,
    Offloading,
    is_system_namespace,
)
from sandfleet.resources.names import OFFLOADINGS
from sandfleet.webhook.admission import Refusal, Request

# Set beside the other label, to the Unix time of that. The offloading may yet be refused, and never come.
UNCONFIRMED_LABEL = "sandfleet.io/scheduling-unconfirmed"
# Longer than an API server works on a write.
CONFIRM_SECONDS = 60
CHECK_SECONDS = 20
# The API server selects namespaces from a cache of its own.
CACHE_LAG_SECONDS = 0.05

log = structlog.get_logger()


class Namespaces:
    """It asks the API server each time: a cache may lack an offloading that came just before the Pod."""

    def __init__(self, hub: Kube, system_namespace: str) -> None:
        self._hub = hub
        self._system_namespace = system_namespace

    async def offloading_of(self, namespace: str) -> Offloading | None:
        obj = await self._hub.get(OFFLOADINGS, namespace, NAME)
        return Offloading.read(HUB, obj) if obj else None

    async def admit_offloading(self, request: Request) -> Json:
        name, is_new = request.namespace, request.operation == "CREATE"
        if request.object["metadata"].get("name") != NAME or is_system_namespace(
            name, self._system_namespace
        ):
            return {}
        present = await self.offloading_of(name)
        if is_new and present and present.deleting:
            raise Refusal(f"{name} is being unoffloaded; try again when that is done")
        if (is_new and present) or not (namespace := await self._hub.get(NAMESPACES, "", name)):
            return {}  # The API server refuses it.
        labels = namespace["metadata"].get("labels", {})
        value = labels.get(SCHEDULING_LABEL, "true" if is_new else None)
        if value != "true" and request.object.get("spec", {}).get("podOffloadingStrategy") == "Remote":
            raise Refusal(f"Remote would have no effect, because {SCHEDULING_ADVICE.format(name)}")
        is_settled = SCHEDULING_LABEL in labels and (value != "true" or UNCONFIRMED_LABEL not in labels)
        if is_new and not is_settled and not request.dry_run:
            marks = {SCHEDULING_LABEL: "true", UNCONFIRMED_LABEL: str(int(clock.now()))}
            await self._hub.patch(NAMESPACES, "", name, {"metadata": {"labels": marks}})
            await asyncio.sleep(CACHE_LAG_SECONDS)
        return {}

    async def keep_confirming(self) -> NoReturn:
        while True:
            try:
                async for namespace in self._hub.items(NAMESPACES, labels=UNCONFIRMED_LABEL):
                    await self._confirm(namespace["metadata"])
            except KubeError as error:
                log.warning("cannot confirm the labels of namespaces", error=str(error))
            await asyncio.sleep(CHECK_SECONDS)

    async def _confirm(self, meta: Json) -> None:
        since = meta["labels"][UNCONFIRMED_LABEL]
        if since.isdecimal() and abs(clock.now() - int(since)) < CONFIRM_SECONDS:
            return
        dropped = [UNCONFIRMED_LABEL]
        if meta["labels"].get(SCHEDULING_LABEL) == "true" and not await self.offloading_of(meta["name"]):
            dropped.append(SCHEDULING_LABEL)
        patch = {"metadata": {"labels": dict.fromkeys(dropped)}}
        with contextlib.suppress(Conflict, NotFound):
            await self._hub.patch(NAMESPACES, "", meta["name"], patch, version=meta["resourceVersion"])

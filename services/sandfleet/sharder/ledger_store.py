"""Reads and writes the ledgers. Only the leader does, each write guarded by the version before."""

import math
from dataclasses import dataclass

from sandfleet.kube import Json, Kube
from sandfleet.kube.resource import CONFIG_MAPS
from sandfleet.messages.base import parse_time
from sandfleet.resources import names
from sandfleet.resources.sharding import ledger
from sandfleet.resources.sharding.ledger import Ledger
from sandfleet.runtime.controller.reconciler import NotYet


@dataclass
class StoredLedger:
    ledger: Ledger
    meta: Json | None
    """Of its ConfigMap, if it has one."""

    @property
    def since(self) -> float:
        # Rounded up, since a creation time has only whole seconds.
        return (parse_time(self.meta["creationTimestamp"]) or 0) + 1 if self.meta else math.inf


class LedgerStore:
    def __init__(self, hub: Kube, system_namespace: str) -> None:
        self._hub = hub
        self._namespace = system_namespace
        self.open: dict[str, StoredLedger] = {}
        """By the namespace of their configs. Each has been read or written in this term."""

    def forget(self, namespace: str) -> None:
        self.open.pop(namespace, None)

    async def namespaces(self) -> list[str]:
        found = self._hub.items(CONFIG_MAPS, self._namespace, labels=ledger.LABEL)
        return [obj["metadata"]["labels"][ledger.LABEL] async for obj in found]

    async def read(self, namespace: str) -> StoredLedger:
        """Each time, so that one that somebody has deleted or restored is noticed."""
        name = ledger.ledger_name(namespace, self._namespace)
        obj = await self._hub.get(CONFIG_MAPS, self._namespace, name)
        try:
            self.open[namespace] = StoredLedger(Ledger.of(obj), obj["metadata"] if obj else None)
        except ValueError:
            self.forget(namespace)
            raise NotYet(
                f"the ConfigMap {self._namespace}/{name} is damaged; if deleted, it is rebuilt"
            ) from None
        return self.open[namespace]

    async def write(self, namespace: str, stored: StoredLedger, new: Ledger) -> None:
        place = (CONFIG_MAPS, self._namespace, ledger.ledger_name(namespace, self._namespace))
        data, meta = {ledger.KEY: new.encode().decode()}, None
        if stored.meta and new == Ledger():
            await self._hub.delete(
                *place, uid=stored.meta["uid"], version=int(stored.meta["resourceVersion"])
            )
        elif stored.meta:
            meta = (await self._hub.patch(*place, {"data": data}, version=stored.meta["resourceVersion"]))[
                "metadata"
            ]
        else:
            labels = {ledger.LABEL: namespace, names.MANAGED_BY_LABEL: names.MANAGER}
            obj = {"metadata": {"namespace": place[1], "name": place[2], "labels": labels}, "data": data}
            meta = (await self._hub.create(CONFIG_MAPS, obj))["metadata"]
        self.open[namespace] = StoredLedger(new, meta)

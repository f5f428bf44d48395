"""Writes the leading replica's address into the virtual Nodes, where the API server looks for a kubelet."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

from sandfleet.kube import Conflict, Json, Key, Kube, KubeError, NotFound
from sandfleet.kube.resource import NODES
from sandfleet.resources.fleet.offloading import ORIGIN_LABEL, node_name
from sandfleet.resources.fleet.origin import origin_of
from sandfleet.runtime.caching.cache import Cache

WITHDRAW_SECONDS = 2


class Endpoint(NamedTuple):
    """Where a Node's kubelet listens."""

    addresses: list[Json]
    port: int


NO_ENDPOINT = Endpoint([], 0)


@dataclass(slots=True)
class Node:
    key: Key
    uid: str
    version: int
    hub_id: str
    member: str | None
    """Set if it is one of the reflector's virtual Nodes."""
    endpoint: Endpoint

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta, status = obj["metadata"], obj.get("status", {})
        hub_id = meta.get("labels", {}).get(ORIGIN_LABEL, "")
        origin = origin_of(cluster, obj, hub_id)
        is_virtual = origin and origin.kind == "node" and meta["name"] == node_name(origin.member)
        port = status.get("daemonEndpoints", {}).get("kubeletEndpoint", {}).get("Port", 0)
        return cls(
            Key.of(cluster, obj),
            meta["uid"],
            int(meta["resourceVersion"]),
            hub_id,
            origin.member if origin and is_virtual else None,
            Endpoint(status.get("addresses", []), port),
        )


class EndpointController:
    """Each key is that of a Node."""

    def __init__(self, hub: Kube, nodes: Cache[Node], own: Endpoint) -> None:
        self._hub = hub
        self._nodes = nodes
        self._own = own

    def keys(self) -> list[Key]:
        return [node.key for node in self._nodes.values() if node.member]

    async def reconcile(self, key: Key) -> None:
        if (node := self._nodes.get(key)) and node.member and node.endpoint != self._own:
            await self._write(node, self._own)

    async def withdraw(self) -> None:
        """The address is about to pass to some other Pod, which must not be sent anybody's commands."""

        async def withdraw_from(key: Key) -> None:
            with suppress(KubeError):
                while (node := await self._nodes.get_live(key)) and node.endpoint == self._own:
                    await self._write(node, NO_ENDPOINT)

        with suppress(TimeoutError):
            async with asyncio.timeout(WITHDRAW_SECONDS):
                await asyncio.gather(*map(withdraw_from, self.keys()))

    async def _write(self, node: Node, endpoint: Endpoint) -> None:
        status = {
            "addresses": endpoint.addresses,
            "daemonEndpoints": {"kubeletEndpoint": {"Port": endpoint.port}},
        }
        with suppress(Conflict, NotFound):  # That change brings the key back.
            written = await self._hub.patch(
                NODES, "", node.key.name, {"status": status}, version=node.version, subresource="status"
            )
            self._nodes.apply_response(node.key.cluster, written)

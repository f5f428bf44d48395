"""The Node object, and the Lease that keeps it Ready."""

import asyncio
import logging
import platform
from collections.abc import Callable
from datetime import UTC, datetime
from ipaddress import IPv4Network

from sandfleet.devstack.addresses import LOOPBACK
from sandfleet.devstack.node.status import condition_is_true, timestamp
from sandfleet.kube import Json, Kube, KubeError
from sandfleet.kube.resource import LEASES, NODES

RENEW_SECONDS = 10
RETRY_SECONDS = 0.5
LEASE_SECONDS = 40
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
# Nothing is enforced, so no request should keep a pod from being scheduled.
AMPLE_RESOURCES = {"cpu": "1M", "memory": "1Pi", "ephemeral-storage": "1Pi"}

log = logging.getLogger(__name__)


class Registration:
    def __init__(
        self, kube: Kube, name: str, network: IPv4Network, kubelet_port: int, on_recovery: Callable[[], None]
    ) -> None:
        self._kube = kube
        self._name = name
        self._network = network
        self._endpoints = {"kubeletEndpoint": {"Port": kubelet_port}}
        self._on_recovery = on_recovery
        self.registered = False

    async def run(self) -> None:
        while True:
            try:
                await self._heartbeat()
            except KubeError as error:
                if self.registered:
                    log.warning("Cannot renew the node's lease: %s", error)
                self.registered = False
            else:
                self.registered = True
            await asyncio.sleep(RENEW_SECONDS if self.registered else RETRY_SECONDS)

    async def _heartbeat(self) -> None:
        """Writes the Node only if it is missing or unready, so that an idle cluster writes only leases."""
        node = await self._kube.get(NODES, "", self._name) or await self._kube.create(NODES, self._node())
        await self._kube.apply(LEASES, self._lease())
        lacks_port = not node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"]
        if lacks_port or not condition_is_true(node, "Ready"):
            await self._kube.patch(NODES, "", self._name, {"status": self._status()}, subresource="status")
            self._on_recovery()

    def _node(self) -> Json:
        labels = {
            "kubernetes.io/hostname": self._name,
            "kubernetes.io/os": "linux",
            "kubernetes.io/arch": ARCHITECTURES.get(platform.machine(), platform.machine()),
        }
        return {
            "apiVersion": "v1",
            "kind": "Node",
            "metadata": {"name": self._name, "labels": labels},
            "spec": {"podCIDR": str(self._network)},
            "status": self._status(),
        }

    def _status(self) -> Json:
        capacity = AMPLE_RESOURCES | {"pods": str(self._network.num_addresses - 2)}
        times = {"lastHeartbeatTime": timestamp(), "lastTransitionTime": timestamp()}
        return {
            "capacity": capacity,
            "allocatable": capacity,
            "addresses": [{"type": "InternalIP", "address": LOOPBACK}],
            "daemonEndpoints": self._endpoints,
            "conditions": [{"type": "Ready", "status": "True", "reason": "StandInReady", **times}],
        }

    def _lease(self) -> Json:
        return {
            "apiVersion": LEASES.api_version,
            "kind": "Lease",
            "metadata": {"name": self._name, "namespace": "kube-node-lease"},
            "spec": {
                "holderIdentity": self._name,
                "leaseDurationSeconds": LEASE_SECONDS,
                "renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
            },
        }

"""Follows the pods that are bound to this node."""

import asyncio
import logging
from typing import Protocol

from sandfleet.devstack.node.pod_ips import PodIps
from sandfleet.kube import Expired, Json, Kube, KubeError
from sandfleet.kube.resource import PODS

WATCH_SECONDS = 300
RETRY_SECONDS = 0.5

log = logging.getLogger(__name__)


class PodRunner(Protocol):
    async def run(self) -> None:
        """Work until cancelled."""

    def update(self, pod: Json) -> None:
        """The pod is new, or may have changed."""

    def remove(self, uid: str) -> None:
        """The pod's object is gone."""

    def reassert(self) -> None:
        """Kubernetes took the node for dead, and so marked its pods unready."""


class PodWatch:
    def __init__(self, kube: Kube, node: str, runner: PodRunner, ips: PodIps, earlier: set[str]) -> None:
        """`earlier` has the UIDs of a former node's pods, which may have been deleted since."""
        self._kube = kube
        self._selector = f"spec.nodeName={node}"
        self._runner = runner
        self._ips = ips
        self._uids = earlier
        self.listed = False

    async def run(self) -> None:
        while True:
            try:
                version = await self._list()
                while True:
                    version = await self._watch(version)
            except KubeError as error:
                if self.listed and not isinstance(error, Expired):
                    log.warning("Lost the watch of pods: %s", error)
                self.listed = False
                await asyncio.sleep(RETRY_SECONDS)

    async def _list(self) -> str:
        pages = [page async for page in self._kube.pages(PODS, fields=self._selector)]
        pods = {pod["metadata"]["uid"]: pod for page in pages for pod in page["items"]}
        for uid in self._uids - pods.keys():
            self._runner.remove(uid)
        self._uids = set(pods)
        # All before any new pod is given an address.
        for uid, pod in pods.items():
            self._ips.adopt(uid, pod["status"].get("podIP"))
        for pod in pods.values():
            self._runner.update(pod)
        self.listed = True
        return str(pages[0]["metadata"]["resourceVersion"])

    async def _watch(self, version: str) -> str:
        async for events in self._kube.watch(PODS, version, seconds=WATCH_SECONDS, fields=self._selector):
            for event in events:
                metadata = event["object"]["metadata"]
                version = metadata["resourceVersion"]
                if event["type"] == "DELETED":
                    self._uids.discard(metadata["uid"])
                    self._runner.remove(metadata["uid"])
                elif event["type"] != "BOOKMARK":
                    self._uids.add(metadata["uid"])
                    self._runner.update(event["object"])
        return version

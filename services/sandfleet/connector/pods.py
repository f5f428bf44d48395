"""Which addresses of this cluster are those of sandboxes' Pods."""

import asyncio
import ipaddress
import random
import time
from collections.abc import Iterator
from typing import NoReturn

import structlog

from sandfleet.kube import Expired, Json, Kube, KubeError, Unavailable
from sandfleet.kube.resource import PODS
from sandfleet.link.refusals import Unreachable
from sandfleet.resources.names import SANDBOX_ID_LABEL, SANDBOXES
from sandfleet.runtime.backoff import backoff_seconds

WATCH_SECONDS = 60
LOOKUP_SECONDS = 4
RECHECK_SECONDS = 1
LOOKUPS_AT_ONCE = 16
# While the API server does not answer, no address changes hands, so sandboxes stay reachable for this long.
OUTAGE_SECONDS = 900

log = structlog.get_logger()


def sandbox_addresses(pod: Json) -> Iterator[str]:
    """None unless a Sandbox controls the Pod, and the Pod still has a network of its own."""
    meta, status = pod["metadata"], pod.get("status") or {}
    is_sandbox = SANDBOX_ID_LABEL in (meta.get("labels") or ()) and any(
        owner.get("controller")
        and owner["kind"] == "Sandbox"
        and owner["apiVersion"].partition("/")[0] == SANDBOXES.group
        for owner in meta.get("ownerReferences") or ()
    )
    if not is_sandbox or pod["spec"].get("hostNetwork") or status.get("phase") in ("Succeeded", "Failed"):
        return
    of_node = _addresses(status, "hostIP")
    yield from _addresses(status, "podIP") - of_node


def _addresses(status: Json, field: str) -> set[str]:
    found = set()
    for text in (status.get(field), *(each.get("ip") for each in status.get(f"{field}s") or ())):
        try:
            found.add(str(ipaddress.ip_address(text or "")))
        except ValueError:
            continue
    return found


class SandboxPods:
    """A watch answers for the Pods that it knows, and the API server for any other, so none is too new."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._by_pod: dict[str, list[str]] = {}
        self._by_address: dict[str, set[str]] = {}
        self._lost_at: float | None = time.monotonic()
        self._lookups = asyncio.Semaphore(LOOKUPS_AT_ONCE)
        self.problem: str | None = "the first list"
        """Until the Pods have been listed once."""

    async def has(self, address: str) -> bool:
        """Raises `Unreachable` if there is no telling."""
        is_known = address in self._by_address
        if is_known and self._lost_at is None:
            return True
        is_recent = is_known and time.monotonic() - (self._lost_at or 0) < OUTAGE_SECONDS
        try:
            async with asyncio.timeout(RECHECK_SECONDS if is_recent else LOOKUP_SECONDS), self._lookups:
                pods = self._kube.items(PODS, labels=SANDBOX_ID_LABEL, fields=f"status.podIP={address}")
                return any([address in sandbox_addresses(pod) async for pod in pods])
        except (KubeError, TimeoutError) as error:
            if is_recent and isinstance(error, Unavailable | TimeoutError):
                return True
            cause = str(error) or "its API server gave no answer in time"
            raise Unreachable(f"the connector cannot tell whether {address} is a sandbox: {cause}") from None

    async def follow(self) -> NoReturn:
        failures = 0
        while True:
            try:
                version = await self._list()
                while True:
                    version = await self._watch(version)
                    failures = 0
            except KubeError as error:
                self._lost_at = self._lost_at or time.monotonic()
                self.problem = self.problem and str(error)
                if not isinstance(error, Expired):
                    log.warning("cannot follow the Pods", error=str(error))
                await asyncio.sleep(backoff_seconds(failures, first=0.5, longest=10) * random.uniform(0.5, 1))
                failures += 1

    async def _list(self) -> str:
        listed, version = dict[str, list[str]](), ""
        async for page in self._kube.pages(PODS, labels=SANDBOX_ID_LABEL):
            version = page["metadata"]["resourceVersion"]
            listed |= {pod["metadata"]["uid"]: list(sandbox_addresses(pod)) for pod in page["items"]}
        for uid in self._by_pod.keys() | listed.keys():
            self._set(uid, listed.get(uid, []))
        self._lost_at, self.problem = None, None
        return version

    async def _watch(self, version: str) -> str:
        async for events in self._kube.watch(PODS, version, seconds=WATCH_SECONDS, labels=SANDBOX_ID_LABEL):
            for event in events:
                pod, kind = event["object"], event["type"]
                version = pod["metadata"]["resourceVersion"]
                if kind != "BOOKMARK":
                    self._set(pod["metadata"]["uid"], [] if kind == "DELETED" else [*sandbox_addresses(pod)])
        return version

    def _set(self, uid: str, addresses: list[str]) -> None:
        for address in self._by_pod.pop(uid, ()):
            self._by_address[address].discard(uid)
            if not self._by_address[address]:
                del self._by_address[address]
        if addresses:
            self._by_pod[uid] = addresses
        for address in addresses:
            self._by_address.setdefault(address, set()).add(uid)

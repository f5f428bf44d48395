"""Who holds each Lease of a namespace. Expiry is timed on our own clock, so clocks need not agree."""

import time

from sandfleet.kube import Kube
from sandfleet.kube.resource import LEASES
from sandfleet.runtime.election.lease_observer import LeaseObserver


class LeaseWatch:
    def __init__(self) -> None:
        self._observers: dict[str, LeaseObserver] = {}

    async def holders(self, hub: Kube, namespace: str) -> dict[str, str]:
        asked_at = time.monotonic()
        specs = {obj["metadata"]["name"]: obj.get("spec", {}) async for obj in hub.items(LEASES, namespace)}
        self._observers = {name: self._observers.get(name) or LeaseObserver() for name in specs}
        return {
            name: spec["holderIdentity"]
            for name, spec in specs.items()
            if not self._observers[name].has_expired(
                spec, spec.get("leaseDurationSeconds", 0), read_at=asked_at
            )
            and spec.get("holderIdentity")
        }

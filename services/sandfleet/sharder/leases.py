"""Who holds each Lease of a namespace. Expiry is timed on our own clock, so clocks need not agree."""

import time

from sandfleet.kube import Json, Kube
from sandfleet.kube.resource import LEASES


class LeaseWatch:
    def __init__(self) -> None:
        self._seen: dict[str, tuple[Json, float]] = {}

    async def holders(self, hub: Kube, namespace: str) -> dict[str, str]:
        asked_at = time.monotonic()
        specs = {obj["metadata"]["name"]: obj.get("spec", {}) async for obj in hub.items(LEASES, namespace)}
        self._seen = {
            name: before
            if (before := self._seen.get(name)) and before[0] == spec
            else (spec, time.monotonic())
            for name, spec in specs.items()
        }
        return {
            name: spec["holderIdentity"]
            for name, (spec, changed_at) in self._seen.items()
            if spec.get("holderIdentity") and asked_at - changed_at <= spec.get("leaseDurationSeconds", 0)
        }

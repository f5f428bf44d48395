"""The two sides of each comparison of claims: a warm claim, and a bare guarded patch."""

import asyncio
import itertools

from sandfleet.resources.names import SANDBOXES
from tests.bench.report import timed, verdict
from tests.support.waiting import eventually

BLOCK = 20
WAYS = ("claim, api.claim", "claim, Python client")
FILL_SECONDS = 1800


class Sides:
    """The patches get sandboxes of their own, so that they never spoil a claim's version."""

    def __init__(self, world):
        self.world = world
        self.pools = itertools.cycle(["pool"])
        self._numbers = itertools.count()
        self._versions = {}

    async def fill(self, sizes):
        for name, size in sizes.items():
            await self.world.apply_pool(size, name)
        await self.wait_for_stock(sizes)

    async def stock(self):
        return {pool.name: pool.available for pool in await self.world.client.pools(self.world.namespace)}

    async def wait_for_stock(self, sizes):
        async def is_there():
            await asyncio.sleep(0.5)
            return sizes.items() <= (await self.stock()).items()

        await eventually(is_there, FILL_SECONDS)

    def note_versions(self, objects):
        versions = {obj["metadata"]["name"]: obj["metadata"]["resourceVersion"] for obj in objects}
        self._versions |= versions
        return list(versions)

    async def patch(self, name):
        metadata = {
            "resourceVersion": self._versions[name],
            "annotations": {"bench": str(next(self._numbers))},
        }
        patched = await self.world.kube.patch(SANDBOXES, self.world.namespace, name, {"metadata": metadata})
        self._versions[name] = patched["metadata"]["resourceVersion"]

    async def claim_by_request(self):
        result = await self.world.claim(f"job-{next(self._numbers)}", pool=next(self.pools))
        assert result["status"] == "claimed", result

    async def claim_by_client(self):
        return await self.world.client.claim(next(self.pools), namespace=self.world.namespace)

    async def singles(self, patched, count, *, under_load=False):
        """The seconds of so many patches, and of claims in each of `WAYS`, after a block to warm up.

        They take turns in blocks, so that what trails one call falls on the next of its own kind.
        The marks that claims leave to be written on their Pods would slow the patches, and are awaited.
        """
        names = itertools.cycle(patched)
        calls = [lambda: self.patch(next(names)), self.claim_by_request, self.claim_by_client]
        samples = [[] for _ in calls]
        for _ in range(1 + count // BLOCK):
            if not under_load:
                await self.settle()
            for call, seconds in zip(calls, samples, strict=True):
                seconds += [await timed(call()) for _ in range(BLOCK)]
        return [seconds[BLOCK:] for seconds in samples]

    async def settle(self):
        """Until the watcher has published all that was written, and the pod keeper has nothing left to do."""
        counts = [None]

        async def is_quiet():
            await asyncio.sleep(0.5)
            counts.append(await self.world.metric("watcher", "sandfleet_watcher_published_total"))
            if counts[-1] != counts[-2]:
                return False
            return not any(status.queued for status in await self.world.status("pod-keeper"))

        await eventually(is_quiet, 300)


def stock_for(singles):
    return len(WAYS) * (BLOCK + singles)


def print_ratios(patch, claims, most):
    print(f"  {'bare guarded patch':<22}{patch * 1000:7.2f} ms")
    for way, claim in zip(WAYS, claims, strict=True):
        print(f"  {way:<22}{claim * 1000:7.2f} ms  {claim / patch:.2f}x  {verdict(claim <= most * patch)}")

"""The two sides of each comparison of claims: a warm claim, and a bare guarded patch.

A claim's time ends when both of its writes have landed: the Sandbox's lock, and then the Pod's labels.
"""

import asyncio
import itertools
import time
from typing import NamedTuple

from sandfleet.resources.names import SANDBOXES
from tests.bench.landings import watching_landings
from tests.bench.report import timed, verdict
from tests.support.waiting import eventually

BLOCK = 20
WAYS = ("claim, api.claim", "claim, Python client")
FILL_SECONDS = 1800


class Times(NamedTuple):
    """Seconds until every write has landed, and until the caller has its reply."""

    landed: float
    replied: float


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
        return result["sandbox"]["id"]

    async def claim_by_client(self):
        return (await self.world.client.claim(next(self.pools), namespace=self.world.namespace)).id

    async def timed_patch(self, name):
        seconds = await timed(self.patch(name))
        return Times(seconds, seconds)

    async def singles(self, patched, count, *, under_load=False):
        """The `Times` of so many patches, and of claims in each of `WAYS`, after a block to warm up.

        They take turns in blocks, so that what trails one call falls on the next of its own kind.
        """
        names = itertools.cycle(patched)
        async with watching_landings(self.world.kube) as landings:
            calls = [
                lambda: self.timed_patch(next(names)),
                lambda: timed_claims(landings, self.claim_by_request),
                lambda: timed_claims(landings, self.claim_by_client),
            ]
            samples = [[] for _ in calls]
            for _ in range(1 + count // BLOCK):
                if not under_load:
                    await self.settle()
                for call, times in zip(calls, samples, strict=True):
                    times += [await call() for _ in range(BLOCK)]
        return [times[BLOCK:] for times in samples]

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


async def timed_claims(landings, claim, at_once=1):
    """`claim` returns its sandbox's id."""
    started = time.perf_counter()
    ids = await asyncio.gather(*(claim() for _ in range(at_once)))
    replied = time.perf_counter()
    landed = max([await landings.of(each) for each in ids])
    return Times(max(landed, replied) - started, replied - started)


def figure_of(samples, figure):
    """Such as the median, of each of the `Times`."""
    return Times(*map(figure, zip(*samples, strict=True)))


def stock_for(singles):
    return len(WAYS) * (BLOCK + singles)


def print_ratios(patch, claims, most):
    print(f"  {'bare guarded patch':<22}{patch.landed * 1000:7.2f} ms")
    for way, claim in zip(WAYS, claims, strict=True):
        landed, replied = (seconds / patch.landed for seconds in claim)
        print(
            f"  {way:<22}{claim.landed * 1000:7.2f} ms  {landed:.2f}x  {verdict(landed <= most)}"
            f"; the reply after {claim.replied * 1000:.2f} ms  {replied:.2f}x  {verdict(replied <= most)}"
        )

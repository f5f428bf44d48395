"""A warm claim beside a bare guarded patch, in one run, with the same services running.

The pool scaler is stopped, so that refills do not disturb either side. The two sides take turns.
"""

import asyncio
import gc
import itertools
import os
import statistics
import time

from sandfleet.resources.names import SANDBOXES
from tests.bench.report import verdict
from tests.support.waiting import eventually, eventually_equal

SINGLES = 300
WARM_UP = 20
BURST = 1000
CONNECTIONS = 16
IDLE_SECONDS = 30


class Bench:
    def __init__(self, world):
        self.world = world
        self.numbers = itertools.count()
        self.targets = {}

    async def prepare(self, rounds):
        """The patches get sandboxes of their own, so that they never spoil a claim's version."""
        self.stock = 2 * (WARM_UP + SINGLES) + 2 * rounds * BURST
        await self.world.apply_pool(self.stock)
        await self.world.apply_pool(BURST, "patched")
        await eventually_equal(self.available, [BURST, self.stock], 600)
        await self.world.stop("pool-scaler")
        self.warm = self.note_versions(await self.world.members("patched"))

    def note_versions(self, objects):
        versions = {obj["metadata"]["name"]: obj["metadata"]["resourceVersion"] for obj in objects}
        self.targets |= versions
        return list(versions)

    async def available(self):
        return [pool.available for pool in await self.world.client.pools(self.world.namespace)]

    async def patch(self, name):
        metadata = {"resourceVersion": self.targets[name], "annotations": {"bench": str(next(self.numbers))}}
        patched = await self.world.kube.patch(SANDBOXES, self.world.namespace, name, {"metadata": metadata})
        self.targets[name] = patched["metadata"]["resourceVersion"]

    async def claim_by_request(self):
        result = await self.world.claim(f"job-{next(self.numbers)}")
        assert result["status"] == "claimed", result

    async def claim_by_client(self):
        await self.world.client.claim("pool", namespace=self.world.namespace)

    async def medians(self):
        """In blocks, so that what trails one call falls on the next of its own kind."""
        names = itertools.cycle(self.warm)
        calls = [lambda: self.patch(next(names)), self.claim_by_request, self.claim_by_client]
        samples = [[] for _ in calls]
        for _ in range((WARM_UP + SINGLES) // WARM_UP):
            for call, seconds in zip(calls, samples, strict=True):
                seconds += [await timed(call()) for _ in range(WARM_UP)]
        return [statistics.median(seconds[WARM_UP:]) for seconds in samples]

    async def patch_burst(self, names):
        names = iter(names)

        async def connection():
            for name in names:
                await self.patch(name)

        await asyncio.gather(*(connection() for _ in range(CONNECTIONS)))

    async def rates(self, rounds):
        async def burst_of(claim):
            await asyncio.gather(*(claim() for _ in range(BURST)))

        # A claim ends the tracking of field managers, so patching claimed sandboxes shows what that saves.
        claimed = self.note_versions(await self.world.objects(SANDBOXES, "sandfleet.io/claim"))
        bursts = [
            lambda: self.patch_burst(self.warm),
            lambda: self.patch_burst((claimed * 2)[:BURST]),
            lambda: burst_of(self.claim_by_request),
            lambda: burst_of(self.claim_by_client),
        ]
        rates = [[] for _ in bursts]
        for _ in range(rounds):
            for burst, per_second in zip(bursts, rates, strict=True):
                await self.settle()
                per_second.append(BURST / await timed(burst()))
        return [statistics.median(per_second) for per_second in rates]

    async def settle(self):
        """Until the watcher has published all that the last burst wrote."""
        counts = [None]

        async def is_quiet():
            await asyncio.sleep(0.5)
            counts.append(await self.world.metric("watcher", "sandfleet_watcher_published_total"))
            return counts[-1] == counts[-2]

        await eventually(is_quiet)

    async def idle_writes(self):
        await self.world.scale(0)
        await self.world.start("pool-scaler")
        await self.world.wait_until_full(0)
        await self.settle()
        before = await self.world.api_writes()
        await asyncio.sleep(IDLE_SECONDS)
        return await self.world.api_writes() - before


async def timed(work):
    started = time.perf_counter()
    await work
    return time.perf_counter() - started


async def measure(world, rounds):
    bench = Bench(world)
    print("Filling the pools", flush=True)
    await bench.prepare(rounds)
    gc.freeze()
    await bench.settle()
    ways = ("claim, api.claim", "claim, Python client")

    print(f"{os.cpu_count()} cores, {bench.stock + BURST} sandboxes")

    patch, *claims = await bench.medians()
    print(f"\nOne at a time, median of {SINGLES} (target: at most 3x)")
    print(f"  {'bare guarded patch':<22}{patch * 1000:6.2f} ms")
    for way, claim in zip(ways, claims, strict=True):
        print(f"  {way:<22}{claim * 1000:6.2f} ms  {claim / patch:.2f}x  {verdict(claim <= 3 * patch)}")

    patches, untracked, *claims = await bench.rates(rounds)
    print(f"\n{BURST} at once, median of {rounds} rounds (target: at least 50%)")
    print(f"  {f'patch, {CONNECTIONS} connections':<22}{patches:6.0f} /s")
    for way, rate in zip(ways, claims, strict=True):
        print(f"  {way:<22}{rate:6.0f} /s  {rate / patches:5.0%}  {verdict(rate >= patches / 2)}")

    shares = " and ".join(f"{rate / untracked:.0%}" for rate in claims)
    print(f"  Without managedFields the patch makes {untracked:.0f} /s, of which the claims are {shares}")

    writes = await bench.idle_writes()
    listed = ", ".join(f"{count:.0f} {resource}" for resource, count in writes.items())
    print(f"\nWrites to Kubernetes in {IDLE_SECONDS} idle seconds: {listed}")
    print(f"  target leases only: {verdict(set(writes) == {'leases'})}")

"""Warm claims on a pool over three clusters, one of them frozen, and a burst that outruns the stock."""

import asyncio
import itertools
import signal
import statistics
import time
from collections import Counter

from tests.bench.landings import watching_landings
from tests.bench.report import verdict
from tests.support.fleet_pools import FleetPool

SINGLES = 100
ROUNDS = 2
MAX_RATIO = 1.25
BURST = 2000
WARM = (200, 150, 150)
FILL_SECONDS = 600
FROZEN = "member-1"


class Bench:
    def __init__(self, fleet, pool):
        self.fleet, self.pool, self.numbers = fleet, pool, itertools.count()

    async def claim(self, landings, cluster):
        started = time.perf_counter()
        reply = await self.fleet.claim(f"job-{next(self.numbers)}")
        assert reply.get("sandbox", {}).get("cluster") == cluster, reply
        await landings.of(reply["sandbox"]["id"])
        return time.perf_counter() - started

    async def singles(self, cluster):
        """With the pool scaler stopped, so that no refill disturbs them."""
        async with watching_landings(self.pool.kubes[cluster]) as landings:
            return [await self.claim(landings, cluster) for _ in range(SINGLES)]

    async def in_one_cluster(self):
        await self.pool.apply(SINGLES, annotations={})
        await self.pool.wait_for_stock(SINGLES, seconds=FILL_SECONDS)
        await self.fleet.stop("pool-scaler")
        seconds = await self.singles("hub")
        await self.clear()
        return seconds

    async def in_three_clusters(self):
        await self.pool.apply(SINGLES)
        await self.pool.wait_for_stock(*[SINGLES] * 3, seconds=FILL_SECONDS)
        await self.fleet.stop("pool-scaler")
        self.fleet.signal(FROZEN, signal.SIGSTOP)
        frozen_at = time.perf_counter()
        await self.pool.wait_for_problem(FROZEN, "Unreachable")
        noticed = time.perf_counter() - frozen_at
        in_hub, spilled = await self.singles("hub"), await self.singles("member-2")
        self.fleet.signal(FROZEN, signal.SIGCONT)
        await self.clear()
        return in_hub, spilled, noticed

    async def clear(self):
        await self.fleet.ask("release", {"selector": "!nothing"})
        await self.fleet.start("pool-scaler")


async def measure(fleet):
    bench = Bench(fleet, await FleetPool(fleet).__aenter__())
    one, in_hub, spilled, noticed = [], [], [], []
    for _ in range(ROUNDS):
        one += await bench.in_one_cluster()
        figures = await bench.in_three_clusters()
        in_hub, spilled, noticed = in_hub + figures[0], spilled + figures[1], [*noticed, figures[2]]
    base = statistics.median(one)
    print(f"A warm claim, median of {ROUNDS * SINGLES} (target: at most {MAX_RATIO}x one cluster)")
    print(f"  {'The pool in one cluster':<46}{base * 1000:6.1f} ms")
    for what, seconds in (("served by the hub", in_hub), ("spilled past it", spilled)):
        ratio, label = statistics.median(seconds) / base, f"In three, one frozen, {what}"
        print(f"  {label:<46}{ratio * base * 1000:6.1f} ms  {ratio:.2f}x  {verdict(ratio <= MAX_RATIO)}")
    print(f"  The freeze was noticed after {max(noticed):.1f} s at most, and those claims began then")

    await bench.pool.apply(WARM[0], f"*={WARM[1]}")
    await bench.pool.wait_for_stock(*WARM, seconds=FILL_SECONDS)
    started = time.perf_counter()
    options = {"namespace": fleet.namespace, "timeout_seconds": FILL_SECONDS}

    async def claim(landings):
        sandbox = await fleet.client.claim("pool", **options)
        await landings.of(sandbox.id)
        return time.perf_counter() - started, sandbox.cluster, sandbox.id

    async with watching_landings(*bench.pool.kubes.values()) as landings:
        samples = await asyncio.gather(*(claim(landings) for _ in range(BURST)))
    seconds, clusters, ids = zip(*samples, strict=True)
    assert len(set(ids)) == BURST
    print(f"\n{BURST} claims at once on {sum(WARM)} warm sandboxes, with refill running")
    p99 = statistics.quantiles(seconds, n=100)[-1]
    print(f"  Median {statistics.median(seconds):.1f} s, p99 {p99:.1f} s, all in {max(seconds):.1f} s")
    print("  " + ", ".join(f"{count} in {cluster}" for cluster, count in sorted(Counter(clusters).items())))

"""A warm claim beside a bare guarded patch, in one run, with the same services running.

The pool scaler is stopped, so that refills do not disturb either side. The two sides take turns.
"""

import asyncio
import gc
import os
import statistics
from collections import Counter
from itertools import cycle, islice

from sandfleet.resources.names import SANDBOXES
from tests.bench.cycle_costs import cpu_seconds
from tests.bench.landings import watching_landings
from tests.bench.report import timed, verdict
from tests.bench.sides import WAYS, Sides, Times, figure_of, print_ratios, stock_for, timed_claims

CONNECTIONS = 16
IDLE_SECONDS = 30
PROCESSES_SHOWN = 10
MOST_MEDIAN, MOST_P99, LEAST_RATE = 1.5, 3, 0.6


def p99(seconds):
    return statistics.quantiles(seconds, n=100)[-1]


async def burst_times(sides, warm, rounds, landings):
    """For each kind of burst, its `Times`, and each process's seconds of CPU in all rounds."""

    async def patch_burst(names):
        names = iter(names)

        async def connection():
            for name in names:
                await sides.patch(name)

        seconds = await timed(asyncio.gather(*(connection() for _ in range(CONNECTIONS))))
        return Times(seconds, seconds)

    # A claim ends the tracking of field managers, so patching claimed sandboxes shows what that saves.
    claimed = sides.note_versions(await sides.world.objects(SANDBOXES, "sandfleet.io/claim"))
    bursts = [
        lambda: patch_burst(warm),
        lambda: patch_burst(islice(cycle(claimed), len(warm))),
        lambda: timed_claims(landings, sides.claim_by_request, len(warm)),
        lambda: timed_claims(landings, sides.claim_by_client, len(warm)),
    ]
    found, spent = [[] for _ in bursts], [Counter() for _ in bursts]
    await sides.settle()
    for _ in range(rounds):
        for burst, times, cpu in zip(bursts, found, spent, strict=True):
            before = cpu_seconds(sides.world.stack)
            times.append(await burst())
            await sides.settle()
            cpu += cpu_seconds(sides.world.stack) - before
    return [figure_of(times, statistics.median) for times in found], spent


def print_cpu(patches, claims, count):
    print(f"\n  {'CPU in ms, for each':<26}{'patch':>8}{'api.claim':>11}")
    rows = [(name, patches[name], seconds) for name, seconds in claims.most_common(PROCESSES_SHOWN)]
    for name, patch, claim in [*rows, ("all processes", patches.total(), claims.total())]:
        print(f"  {name:<26}{patch * 1000 / count:8.2f}{claim * 1000 / count:11.2f}")


async def idle_writes(sides):
    world = sides.world
    await world.scale(0)
    await world.start("pool-scaler")
    await world.wait_until_full(0)
    await sides.settle()
    before = await world.api_writes()
    await asyncio.sleep(IDLE_SECONDS)
    return await world.api_writes() - before


async def measure(world, rounds, singles, burst):
    sides, stock = Sides(world), stock_for(singles) + len(WAYS) * rounds * burst
    print("Filling the pools", flush=True)
    await sides.fill({"pool": stock, "patched": burst})
    await world.stop("pool-scaler")
    warm = sides.note_versions(await world.warm_sandboxes("patched"))
    gc.freeze()
    await sides.settle()
    print(f"{os.cpu_count()} cores, {stock + burst} sandboxes")

    samples = await sides.singles(warm, singles)
    for name, figure, most in (("median", statistics.median, MOST_MEDIAN), ("p99", p99, MOST_P99)):
        print(f"\nOne at a time, {name} of {singles} (target: at most {most}x)")
        patch, *claims = (figure_of(times, figure) for times in samples)
        print_ratios(patch, claims, most)

    async with watching_landings(world.kube) as landings:
        bursts, cpu = await burst_times(sides, warm, rounds, landings)
    patches, untracked, *claims = (burst / times.landed for times in bursts)
    print(f"\n{burst} at once, median of {rounds} rounds (target: at least {LEAST_RATE:.0%})")
    print(f"  {f'patch, {CONNECTIONS} connections':<22}{patches:6.0f} /s")
    for way, rate, times in zip(WAYS, claims, bursts[2:], strict=True):
        replies = burst / times.replied
        print(
            f"  {way:<22}{rate:6.0f} /s  {rate / patches:5.0%}  {verdict(rate >= LEAST_RATE * patches)}"
            f"; the replies {replies:.0f} /s  {replies / patches:.0%}"
        )

    shares = " and ".join(f"{rate / untracked:.0%}" for rate in claims)
    print(f"  Without managedFields the patch makes {untracked:.0f} /s, of which the claims are {shares}")
    print_cpu(cpu[0], cpu[2], rounds * burst)

    writes = await idle_writes(sides)
    listed = ", ".join(f"{count:.0f} {resource}" for resource, count in writes.items())
    print(f"\nWrites to Kubernetes in {IDLE_SECONDS} idle seconds: {listed}")
    print(f"  target leases only: {verdict(set(writes) == {'leases'})}")

"""A warm claim beside a bare guarded patch, in one run, with the same services running.

The pool scaler is stopped, so that refills do not disturb either side. The two sides take turns.
"""

import asyncio
import gc
import os
import statistics

from sandfleet.resources.names import SANDBOXES
from tests.bench.landings import watching_landings
from tests.bench.report import timed, verdict
from tests.bench.sides import WAYS, Sides, Times, figure_of, print_ratios, stock_for, timed_claims

SINGLES = 1000
BURST = 1000
CONNECTIONS = 16
IDLE_SECONDS = 30
MOST_MEDIAN, MOST_P99, LEAST_RATE = 2, 3, 0.65


def p99(seconds):
    return statistics.quantiles(seconds, n=100)[-1]


async def burst_times(sides, warm, rounds, landings):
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
        lambda: patch_burst(claimed[:BURST]),
        lambda: timed_claims(landings, sides.claim_by_request, BURST),
        lambda: timed_claims(landings, sides.claim_by_client, BURST),
    ]
    found = [[] for _ in bursts]
    for _ in range(rounds):
        for burst, times in zip(bursts, found, strict=True):
            await sides.settle()
            times.append(await burst())
    return [figure_of(times, statistics.median) for times in found]


async def idle_writes(sides):
    world = sides.world
    await world.scale(0)
    await world.start("pool-scaler")
    await world.wait_until_full(0)
    await sides.settle()
    before = await world.api_writes()
    await asyncio.sleep(IDLE_SECONDS)
    return await world.api_writes() - before


async def measure(world, rounds):
    sides, stock = Sides(world), stock_for(SINGLES) + len(WAYS) * rounds * BURST
    print("Filling the pools", flush=True)
    await sides.fill({"pool": stock, "patched": BURST})
    await world.stop("pool-scaler")
    warm = sides.note_versions(await world.warm_sandboxes("patched"))
    gc.freeze()
    await sides.settle()
    print(f"{os.cpu_count()} cores, {stock + BURST} sandboxes")

    samples = await sides.singles(warm, SINGLES)
    for name, figure, most in (("median", statistics.median, MOST_MEDIAN), ("p99", p99, MOST_P99)):
        print(f"\nOne at a time, {name} of {SINGLES} (target: at most {most}x)")
        patch, *claims = (figure_of(times, figure) for times in samples)
        print_ratios(patch, claims, most)

    async with watching_landings(world.kube) as landings:
        bursts = await burst_times(sides, warm, rounds, landings)
    patches, untracked, *claims = (BURST / times.landed for times in bursts)
    print(f"\n{BURST} at once, median of {rounds} rounds (target: at least {LEAST_RATE:.0%})")
    print(f"  {f'patch, {CONNECTIONS} connections':<22}{patches:6.0f} /s")
    for way, rate, times in zip(WAYS, claims, bursts[2:], strict=True):
        replies = BURST / times.replied
        print(
            f"  {way:<22}{rate:6.0f} /s  {rate / patches:5.0%}  {verdict(rate >= LEAST_RATE * patches)}"
            f"; the replies {replies:.0f} /s  {replies / patches:.0%}"
        )

    shares = " and ".join(f"{rate / untracked:.0%}" for rate in claims)
    print(f"  Without managedFields the patch makes {untracked:.0f} /s, of which the claims are {shares}")

    writes = await idle_writes(sides)
    listed = ", ".join(f"{count:.0f} {resource}" for resource, count in writes.items())
    print(f"\nWrites to Kubernetes in {IDLE_SECONDS} idle seconds: {listed}")
    print(f"  target leases only: {verdict(set(writes) == {'leases'})}")

"""Claims and memory with 10,000 sandboxes in 100 pools, beside 1,000 in one."""

import asyncio
import gc
import itertools
import statistics

from tests.bench.report import heap_megabytes, resident_megabytes, verdict
from tests.bench.sides import WAYS, Sides, figure_of

SINGLES = 300
SMALL_SIZE, POOLS, POOL_SIZE = 1000, 100, 100
ROUND = 1000
AT_ONCE = 32
SAMPLES = 10
MOST_SLOWDOWN, MOST_MEGABYTES, MOST_GROWTH = 1.2, 200, 1.1


async def medians(sides):
    """With the pool scaler stopped. Afterwards the claimed sandboxes are released."""
    world = sides.world
    await world.stop("pool-scaler")
    warm = sides.note_versions(await world.warm_sandboxes("patched"))
    gc.freeze()
    await sides.settle()
    found = [figure_of(times, statistics.median).landed for times in await sides.singles(warm, SINGLES)]
    await world.client.release(selector="sandfleet.io/claim")
    await world.start("pool-scaler")
    return found


async def churn(sides, sizes, claims):
    """In rounds, after each of which the pools fill up again."""
    for done in range(0, claims, ROUND):
        turns = iter(range(min(ROUND, claims - done)))

        async def caller(turns=turns):
            for _ in turns:
                await sides.world.client.release(await sides.claim_by_client())

        await asyncio.gather(*(caller() for _ in range(AT_ONCE)))
        await sides.wait_for_stock(sizes)


async def measure(world, claims):
    sides = Sides(world)
    await sides.fill({"pool": SMALL_SIZE, "patched": POOL_SIZE})
    small_patch, *small = await medians(sides)
    sizes = {"pool": POOL_SIZE} | {f"pool-{number}": POOL_SIZE for number in range(1, POOLS)}
    await sides.fill(sizes)
    sides.pools = itertools.cycle(sizes)
    large_patch, *large = await medians(sides)

    print(f"Median of {SINGLES}, with {SMALL_SIZE} in one pool and with {POOLS * POOL_SIZE} in {POOLS}")
    print(f"(target: at most {MOST_SLOWDOWN}x)")
    drift = large_patch / small_patch
    print(
        f"  {'bare guarded patch':<22}{small_patch * 1000:6.2f} ms {large_patch * 1000:6.2f} ms  {drift:.2f}x"
    )
    for way, before, after in zip(WAYS, small, large, strict=True):
        # Minutes lie between the two, and the patch shows how much of the change is the machine's.
        slowdown = after / before
        print(
            f"  {way:<22}{before * 1000:6.2f} ms {after * 1000:6.2f} ms  {slowdown:.2f}x"
            f"  {verdict(slowdown <= MOST_SLOWDOWN)}; beside the patch {slowdown / drift:.2f}x"
            f"  {verdict(slowdown / drift <= MOST_SLOWDOWN)}"
        )
    await sides.wait_for_stock(sizes)
    await follow_memory(sides, sizes, claims)


async def follow_memory(sides, sizes, claims):
    pids = {name: sides.world.stack.pid(name) for name in sides.world.stack.services}

    def print_row(title, cells):
        padded = (f"{cell:>{max(len(name), 6)}}" for name, cell in zip(pids, cells, strict=True))
        print(f"  {title:<7}", *padded, flush=True)

    print(f"\nMB of heap after so many claims and releases (target: from the first {claims // SAMPLES} on a")
    print(f"growth of at most {MOST_GROWTH}x, and a peak of all resident memory under {MOST_MEGABYTES})")
    print_row("", pids)
    heaps = []
    for number in range(SAMPLES + 1):
        if number:
            await churn(sides, sizes, claims // SAMPLES)
        heaps.append([heap_megabytes(pid) for pid in pids.values()])
        print_row(number * (claims // SAMPLES), (f"{heap:.1f}" for heap in heaps[-1]))
    peaks = [resident_megabytes(pid, peak=True) for pid in pids.values()]
    growths = [last / first for first, last in zip(heaps[1], heaps[-1], strict=True)]
    print_row("peak", map(round, peaks))
    print_row("", (verdict(peak < MOST_MEGABYTES) for peak in peaks))
    print_row("growth", (f"{growth:.2f}x" for growth in growths))
    print_row("", (verdict(growth <= MOST_GROWTH) for growth in growths))

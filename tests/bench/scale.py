"""Claims and memory with 10,000 sandboxes in 100 pools, beside 1,000 in one."""

import asyncio
import gc
import itertools
import statistics

from sandfleet.runtime.service import service_names
from tests.bench.report import resident_megabytes, verdict
from tests.bench.sides import WAYS, Sides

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
    warm = sides.note_versions(await world.pool_members("patched"))
    gc.freeze()
    await sides.settle()
    found = [statistics.median(seconds) for seconds in await sides.singles(warm, SINGLES)]
    await world.client.release(selector="sandfleet.io/claim")
    await world.start("pool-scaler")
    return found


async def churn(sides, sizes, claims):
    """In rounds, after each of which the pools fill up again."""
    for done in range(0, claims, ROUND):
        turns = iter(range(min(ROUND, claims - done)))

        async def caller(turns=turns):
            for _ in turns:
                await (await sides.claim_by_client()).release()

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
    for way, before, after in zip(
        ("bare guarded patch", *WAYS), (small_patch, *small), (large_patch, *large), strict=True
    ):
        judged = verdict(after <= MOST_SLOWDOWN * before) if way in WAYS else ""
        print(
            f"  {way:<22}{before * 1000:6.2f} ms {after * 1000:6.2f} ms  {after / before:.2f}x  {judged}",
            flush=True,
        )

    await sides.wait_for_stock(sizes)
    memory = {name: [] for name in service_names()}
    for sample in range(SAMPLES + 1):
        if sample:
            await churn(sides, sizes, claims // SAMPLES)
        for name, megabytes in memory.items():
            megabytes.append(resident_megabytes(world.stack.pid(name)))
    print(f"\nResident MB, at first and after each {claims // SAMPLES} claims and releases")
    print(f"(target: under {MOST_MEGABYTES}, and in the second half at most {MOST_GROWTH}x)")
    for name, megabytes in memory.items():
        growth = megabytes[-1] / megabytes[SAMPLES // 2]
        judged = verdict(max(megabytes) < MOST_MEGABYTES and growth <= MOST_GROWTH)
        print(f"  {name:<16}{''.join(f'{each:5.0f}' for each in megabytes)}  {growth:.2f}x  {judged}")

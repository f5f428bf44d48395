"""A warm claim beside a bare guarded patch, while the claimed pool grows as fast as it can."""

import gc
import statistics
import time

from tests.bench.sides import Sides, figure_of, print_ratios, stock_for
from tests.support.waiting import eventually

SINGLES = 200
PATCHED = 100
GROWN_SIZE = 10_000
MOST = 2


async def measure(world):
    sides, stock = Sides(world), stock_for(SINGLES)
    await sides.fill({"pool": stock, "patched": PATCHED})
    warm = sides.note_versions(await world.warm_sandboxes("patched"))
    gc.freeze()

    async def pods_made():
        return (await world.api_writes_in_detail())["POST", "", "pods"]

    async def is_refilling():
        return (await sides.stock())["pool"] > stock

    await world.scale(GROWN_SIZE)
    await eventually(is_refilling)
    before, began = await pods_made(), time.monotonic()
    samples = await sides.singles(warm, SINGLES, under_load=True)
    patch, *claims = (figure_of(times, statistics.median) for times in samples)
    rate = (await pods_made() - before) / (time.monotonic() - began)
    assert (await world.pool())["status"]["replicas"] < GROWN_SIZE, "the refill ended before the claims did"
    print(f"While the pool gains {rate:.0f} Pods a second, median of {SINGLES} (target: at most {MOST}x)")
    print_ratios(patch, claims, MOST)

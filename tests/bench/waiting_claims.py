"""The claimer's memory for each claim that waits at an empty pool."""

from sandfleet.runtime.tasks import for_each
from tests.bench.report import heap_megabytes

# The first claims also load code and fill buffers.
WARM_UP, WAITING = 400, 2000
AT_ONCE = 8


async def measure(world):
    async def heap_with(first, last):
        bodies = [world.claim_body(f"job-{number}", timeoutSeconds=600) for number in range(first, last)]
        await for_each(bodies, world.submit, at_once=AT_ONCE)
        await world.wait_until_waiting(last)
        return heap_megabytes(world.stack.pid("claimer"))

    await world.full_pool(0)
    before = await heap_with(0, WARM_UP)
    after = await heap_with(WARM_UP, WARM_UP + WAITING)
    each = (after - before) * 1024 / WAITING
    print(f"The claimer's heap grows by {each:.1f} KiB for each of {WAITING} waiting claims")

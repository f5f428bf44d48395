"""The share of an announced burst that is served warm, from a pool whose own size is 0."""

import asyncio
import time

from tests.bench.report import verdict
from tests.support.waiting import eventually_equal

LEAST_WARM = 0.99
PATIENCE_SECONDS = 1800


async def measure(world, count):
    client, here = world.client, {"namespace": world.namespace}
    await world.apply_pool(0)
    started = time.perf_counter()
    announcement = await client.expect("pool", count=count, in_seconds=300, **here)
    await client.wait_for_announcement(announcement.id, timeout_seconds=PATIENCE_SECONDS)
    ready_at = time.perf_counter()
    before = await world.api_writes_in_detail()

    # A claim that finds no stock gets a new sandbox, and its result says so.
    results = await asyncio.gather(
        *(world.claim(f"job-{number}", createOnNoStock=True, timeoutSeconds=80) for number in range(count))
    )
    claimed_at = time.perf_counter()
    warm = sum(each["status"] == "claimed" and each["metrics"]["lockType"] == "update" for each in results)

    async def state():
        return (await client.announcement(announcement.id)).state

    await eventually_equal(state, "used")
    await world.wait_until_full(0)
    created = (await world.api_writes_in_detail() - before)["POST", "agents.kruise.io", "sandboxes"]
    print(f"An announced burst of {count} at once (target: at least {LEAST_WARM:.0%} served warm)")
    print(
        f"  ready {ready_at - started:.1f} s after the announcement, claimed in {claimed_at - ready_at:.1f} s"
    )
    print(f"  served warm: {warm}, {warm / count:.1%}  {verdict(warm >= LEAST_WARM * count)}")
    print(f"  sandboxes created since the burst began: {created}")

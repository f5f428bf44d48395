"""The time and the writes to Kubernetes that it takes to fill one pool."""

import asyncio
import os
import time

from sandfleet.runtime.telemetry.kube_events import PAUSE_SECONDS
from tests.bench.report import verdict
from tests.support.waiting import eventually, eventually_equal

MAX_WRITES_PER_SANDBOX = 4
FILL_SECONDS = 1800
# The metrics do not say who wrote. None of our services may write these, and all else counts as ours.
NOT_OURS = {
    ("", "pods/binding"): "scheduler",
    ("events.k8s.io", "events"): "scheduler",
    ("", "pods/status"): "node",
    ("", "nodes"): "node",
    ("", "nodes/status"): "node",
    ("agents.kruise.io", "sandboxsets"): "benchmark",
}


async def settled_writes(world):
    """Once only leases are being written, so that the last status and the last Event are counted."""
    seen = [None]

    async def when_quiet():
        await asyncio.sleep(2 * PAUSE_SECONDS)
        writes = await world.api_writes_in_detail()
        seen.append({kind: count for kind, count in writes.items() if kind[2] != "leases"})
        return seen[-1] == seen[-2] and writes

    return await eventually(when_quiet, 120)


async def measure(world, size):
    async def claimable():
        return [pool.available for pool in await world.client.pools(world.namespace)]

    await world.full_pool(0)
    before = await settled_writes(world)
    print(f"Filling a pool of {size} on {os.cpu_count()} cores", flush=True)
    started = time.perf_counter()
    await world.scale(size)
    await eventually_equal(claimable, [size], FILL_SECONDS)
    seconds = time.perf_counter() - started
    await world.wait_until_full(size)
    writes = await settled_writes(world) - before

    print(f"  All can be claimed after {seconds:.1f} s, {size / seconds:.0f} /s")
    print(f"\nWrites to Kubernetes (target: at most {MAX_WRITES_PER_SANDBOX} of ours per sandbox)")
    rows = [(NOT_OURS.get(kind[1:], "ours"), *kind, count) for kind, count in writes.most_common()]
    for writer, verb, group, resource, count in sorted(rows, key=lambda row: row[0] != "ours"):
        print(f"  {writer:<11}{verb:<8}{group or 'core':<21}{resource:<20}{count:6}")
    ours = sum(count for writer, *_, count in rows if writer == "ours")
    print(
        f"  {ours} of ours, {ours / size:.2f} per sandbox  {verdict(ours <= MAX_WRITES_PER_SANDBOX * size)}"
    )

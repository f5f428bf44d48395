"""A warm claim on a pool with the agent, as E2B's users get it: its writes and its time.

The kinds take turns. The pool scaler is stopped meanwhile, so every write but a Lease's is a claim's.
"""

import itertools
import statistics
from collections import Counter
from functools import partial

from sandfleet.kube.resource import PODS
from tests.bench.landings import watching_landings
from tests.bench.sides import Sides, figure_of, timed_claims
from tests.support.agent_pools import agent_spec
from tests.support.waiting import eventually_equal

BLOCK = 3
VARIABLES = {"envVars": {"TASK": "42"}}
# A sandbox that may be kept as failed is always handed over by a second write.
KINDS = {
    "without init": {"skipInitRuntime": True},
    "with init": {},
    "with variables": VARIABLES,
    "with a hand-over": {"reserveFailedSandbox": True},
    "with both": {"reserveFailedSandbox": True} | VARIABLES,
}


async def measure(world, count):
    sides, numbers, stock = Sides(world), itertools.count(), BLOCK * len(KINDS)
    samples, writes = {kind: [] for kind in KINDS}, {kind: Counter() for kind in KINDS}

    async def claim(fields):
        result = await world.claim(f"job-{next(numbers)}", labels={"bench": "agent"}, **fields)
        assert result["status"] == "claimed", result
        return result["sandbox"]["id"]

    async def pods():
        return len(await world.objects(PODS))

    await world.apply_pool(stock, **agent_spec())
    for turn in range(-(-count // BLOCK)):
        await world.wait_until_full(stock)
        await eventually_equal(pods, stock, 120)
        await world.stop("pool-scaler")
        await sides.settle()
        order = list(KINDS)
        order = order[turn % len(order) :] + order[: turn % len(order)]  # The first finds cold caches.
        async with watching_landings(world.kube) as landings:
            before = await world.api_writes()
            for kind in order:
                samples[kind] += [
                    await timed_claims(landings, partial(claim, KINDS[kind])) for _ in range(BLOCK)
                ]
                await sides.settle()
                after = await world.api_writes()
                writes[kind] += after - before
                before = after
        await world.ask("release", {"selector": "bench=agent"})
        await world.start("pool-scaler")

    print(f"A warm claim on a pool with the agent, median of {len(samples['with init'])}")
    print(f"  {'':<18}{'reply':>10}{'all writes':>12}   writes for each claim")
    for kind, times in samples.items():
        landed, replied = figure_of(times, statistics.median)
        each = ", ".join(
            f"{n / len(times):.2f} {name}" for name, n in sorted(writes[kind].items()) if name != "leases"
        )
        print(f"  {kind:<18}{replied * 1000:7.1f} ms{landed * 1000:9.1f} ms   {each}")

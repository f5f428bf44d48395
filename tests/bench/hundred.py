"""A pool over a hundred simulated members: a warm claim, the upkeep at rest, memory, and the time to load."""

import asyncio
import contextlib
import itertools
import os
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from sandfleet.devstack import Stack
from sandfleet.resources.names import SANDBOXES
from sandfleet.runtime.clusters.connections import IDLE_AFTER_SECONDS
from tests.bench.cycle_costs import cpu_seconds, nats_traffic
from tests.bench.hundred_fleet import SimulatedFleet
from tests.bench.hundred_members import ORIGINAL
from tests.bench.landings import watching_landings
from tests.bench.report import resident_megabytes, timed, verdict
from tests.support.released import released_runner
from tests.support.world import Fleet, name_of

# The last commit in which each cache and each watch did its own upkeep.
EARLIER = "9dbbc0f"
EARLIER_MEMBERS, EARLIER_SANDBOXES = 10, 100
# It may miss what happens once a minute, which can only flatter the earlier commit.
SHORT_SECONDS = 15
SETTLE_SECONDS = 5
MOST_CLAIM_RATIO, MOST_UPKEEP = 1.2, 0.1
CLAIMS, WARM_UP = 100, 10
SERVICES = (
    *("watcher", "pool-scaler", "pool-autoscaler", "pod-keeper", "claimer", "route-keeper", "gateway"),
    *("snapshot-keeper", "template-builder", "cluster-synchro", "search", "reflector"),
)
UP = """
import os, sys
from sandfleet.devstack import Stack, StackOptions
options = StackOptions(services=sys.argv[2:], members=1, node="simulated", owner_pid=os.getppid())
Stack(sys.argv[1]).up(options)
"""
NATS_IN, NATS_OUT = "NATS messages in", "NATS messages out"
REQUESTS, CPU = "API requests", "CPU in ms, of our services and NATS"
MEASURES = (NATS_IN, NATS_OUT, REQUESTS, CPU)


async def upkeep(simulated, seconds, settle_seconds=SETTLE_SECONDS):
    """For each second at rest, by the measure and by who or what caused it."""
    fleet = simulated.fleet

    async def counts():
        found = Counter()
        found[REQUESTS, "to the hub"] = (await fleet.api_requests()).total()
        for what, count in (await simulated.member_requests()).items():
            found[REQUESTS, what] = count
        for (name, field), count in (await nats_traffic(fleet)).items():
            if name in SERVICES and field.endswith("msgs"):
                found[NATS_IN if field == "in_msgs" else NATS_OUT, name] = count
        for name, used in cpu_seconds(fleet.stack).items():
            if name in (*SERVICES, "nats"):
                found[CPU, name] = used * 1000
        return found, time.perf_counter()

    await asyncio.sleep(settle_seconds)
    before, started = await counts()
    await asyncio.sleep(seconds)
    after, ended = await counts()
    return {key: (after[key] - before[key]) / (ended - started) for key in after}


def for_each_member(one, many, members):
    return Counter({key: (value - one.get(key, 0)) / (members - 1) for key, value in many.items()})


def total(figures, measure):
    return sum(value for (each, _), value in figures.items() if each == measure)


async def claim_times(simulated, count):
    """Medians with the pool scaler stopped. Claims empty the hub, and then spill over to the first member."""
    fleet, numbers, times = simulated.fleet, itertools.count(), {}
    await fleet.stop("pool-scaler")

    async def claim(landings, cluster):
        reply = await fleet.claim(f"job-{simulated.registered}-{next(numbers)}")
        assert reply.get("sandbox", {}).get("cluster") == cluster, reply
        await landings.of(reply["sandbox"]["id"])

    for cluster, kube, where in (("hub", fleet.kube, "the hub"), (ORIGINAL, simulated.first, "a member")):
        async with watching_landings(kube) as landings:
            seconds = [await timed(claim(landings, cluster)) for _ in range(WARM_UP + count)]
        times[f"A warm claim, served by {where}"] = median(seconds[WARM_UP:])
    name = name_of((await fleet.objects(SANDBOXES))[0])
    patches = ({"metadata": {"annotations": {"bench": str(next(numbers))}}} for _ in range(count))
    seconds = [await timed(fleet.kube.patch(SANDBOXES, fleet.namespace, name, each)) for each in patches]
    return times | {"A bare patch in the hub": median(seconds)}


@contextlib.asynccontextmanager
async def earlier_fleet():
    with tempfile.TemporaryDirectory() as directory:
        stack = Stack(Path(directory, "stack"))
        fleet = Fleet(stack, None)
        try:
            released_runner(source := Path(directory, "source"), commit=EARLIER)(
                "-c", UP, stack.directory, *SERVICES
            )
            yield await fleet.__aenter__(), {"PYTHONPATH": f"{source}/libs:{source}/services"}
        finally:
            await fleet.close()
            stack.down()


async def earlier_upkeep(members, sandboxes):
    async with (
        earlier_fleet() as (fleet, env),
        SimulatedFleet(fleet, members, sandboxes, 1, env) as simulated,
    ):
        one = await upkeep(simulated, SHORT_SECONDS)
        await simulated.register_the_rest()
        return for_each_member(one, await upkeep(simulated, SHORT_SECONDS), members)


def print_upkeep(ours, earlier):
    print(f"\n{'At rest, for each member and second':<50}{'now':>9}{EARLIER if earlier else '':>9}")
    for measure in MEASURES:
        now, then = total(ours, measure), total(earlier, measure)
        ratio = f"{then:9.2f}  {now / then:.2f}x  {verdict(now <= MOST_UPKEEP * then)}" if then else ""
        print(f"  {measure:<48}{now:9.2f}{ratio}")
        for key, value in (ours | earlier).most_common():
            if key[0] == measure and (ours[key] >= now / 50 or (earlier and value >= then / 20)):
                print(f"    {key[1]:<46}{ours[key]:9.2f}" + (f"{earlier[key]:9.2f}" if earlier else ""))


async def measure(fleet, members, sandboxes, seconds, *, with_earlier):
    print(
        f"{members} simulated members with {sandboxes} sandboxes each, on {os.cpu_count()} cores", flush=True
    )
    count = min(CLAIMS, sandboxes - WARM_UP)
    async with SimulatedFleet(fleet, members, sandboxes, WARM_UP + count) as simulated:
        with_one = await claim_times(simulated, count)
        await simulated.refill()
        one = await upkeep(simulated, min(seconds, SHORT_SECONDS))
        memory = {name: resident_megabytes(fleet.stack.pid(name)) for name in (*SERVICES, "nats")}
        print(
            f"From registering the others until all is at rest: {await simulated.register_the_rest():.1f} s",
            flush=True,
        )
        many = await upkeep(simulated, seconds, min(seconds, IDLE_AFTER_SECONDS))
        ours = for_each_member(one, many, members)
        print(f"\n{'At rest, in all, for each second':<38}{'1 member':>12}{members:>12}")
        for each in MEASURES:
            print(f"  {each:<36}{total(one, each):12.1f}{total(many, each):12.1f}")
        print(f"\n{'Resident memory in MB':<38}{'1 member':>12}{members:>12}{'peak':>12}")
        for name, before in memory.items():
            now, peak = (resident_megabytes(fleet.stack.pid(name), peak=each) for each in (False, True))
            print(f"  {name:<36}{before:12.0f}{now:12.0f}{peak:12.0f}")
        with_all = await claim_times(simulated, count)
        await fleet.close()
        fleet.stack.down()
    print(f"\n{f'Median of {count}, in ms':<38}{'1 member':>12}{members:>12}  target: {MOST_CLAIM_RATIO}x")
    for what, before in with_one.items():
        ratio = with_all[what] / before
        judged = verdict(ratio <= MOST_CLAIM_RATIO) if "claim" in what else ""
        print(
            f"  {what:<36}{before * 1000:12.2f}{with_all[what] * 1000:12.2f}  {ratio:.2f}x  {judged}",
            flush=True,
        )
    earlier = Counter()
    if with_earlier:
        sizes = min(members, EARLIER_MEMBERS), min(sandboxes, EARLIER_SANDBOXES)
        print(f"\n{EARLIER} is measured with {sizes[0]} members of {sizes[1]} sandboxes", flush=True)
        earlier = await earlier_upkeep(*sizes)
    print_upkeep(ours, earlier)

"""How soon and how fast ConfigMaps of the hub reach a member, beside bare writes to that member."""

import asyncio
import contextlib
import statistics
import time

from sandfleet.kube.resource import CONFIG_MAPS, NAMESPACES
from sandfleet.runtime.tasks import for_each
from tests.bench.report import verdict
from tests.support.mirrors import Mirror

CHANGES = 200
OBJECTS = 2000
CONNECTIONS = 16
MAX_LATENCY_RATIO = 4
MIN_RATE_SHARE = 0.5
WATCH_SECONDS = 900


class Arrivals:
    """When a watch of the member first showed each value."""

    def __init__(self):
        self.at = {}
        self._news = asyncio.Event()

    async def follow(self, member, version):
        async for events in member.watch(CONFIG_MAPS, version, seconds=WATCH_SECONDS, labels="bench"):
            for event in events:
                self.at.setdefault(event["object"].get("data", {}).get("value"), time.perf_counter())
            self._news.set()

    async def of(self, values):
        async with asyncio.timeout(WATCH_SECONDS):
            for value in values:
                while value not in self.at:
                    self._news.clear()
                    await self._news.wait()
        return max(self.at[value] for value in values)


async def create_all(kube, namespace, values):
    async def create(value):
        metadata = {"namespace": namespace, "name": value, "labels": {"bench": "yes"}}
        await kube.create(CONFIG_MAPS, {"metadata": metadata, "data": {"value": value, "filler": "x" * 1000}})

    await for_each(values, create, at_once=CONNECTIONS)


async def measure_latency(mirror, arrivals):
    await mirror.member.create(NAMESPACES, {"metadata": {"name": "bare"}})
    await create_all(mirror.member, "bare", ["changing"])
    await create_all(mirror.hub, mirror.namespace, ["changing"])
    await mirror.wait_for_copy(CONFIG_MAPS, "changing")
    bare, from_request, from_reply = [], [], []
    for number in range(CHANGES):
        started = time.perf_counter()
        await mirror.member.patch(CONFIG_MAPS, "bare", "changing", {"data": {"value": f"bare-{number}"}})
        bare.append(time.perf_counter() - started)
        await asyncio.sleep(0.03)  # Until the services have finished with it.
        started, value = time.perf_counter(), f"change-{number}"
        await mirror.hub.patch(CONFIG_MAPS, mirror.namespace, "changing", {"data": {"value": value}})
        replied, arrived = time.perf_counter(), await arrivals.of([value])
        from_request.append(arrived - started)
        from_reply.append(arrived - replied)
        await asyncio.sleep(0.03)
    write = statistics.median(bare)
    print(f"From a change to its copy, median of {CHANGES} (target: at most {MAX_LATENCY_RATIO}x one write)")
    print(f"  A bare patch in the member      {write * 1000:6.1f} ms")
    for what, times in (("reply to", from_reply), ("sending of", from_request)):
        ratio = statistics.median(times) / write
        label = f"From the {what} the change"
        is_met = ratio <= MAX_LATENCY_RATIO
        print(f"  {label:<32}{ratio * write * 1000:6.1f} ms  {ratio:.2f}x  {verdict(is_met)}")


async def measure_rate(fleet, arrivals, rounds):
    bare, reflected = [], []
    for number in range(rounds):
        mirror = Mirror(fleet, await fleet.new_namespace())
        values = [f"copy-{number}-{index}" for index in range(OBJECTS)]
        await create_all(fleet.kube, mirror.namespace, values)
        await mirror.settle()
        started = time.perf_counter()
        await mirror.apply_offloading()
        reflected.append(OBJECTS / (await arrivals.of(values) - started))
        await mirror.settle()

        values = [f"bare-{number}-{index}" for index in range(OBJECTS)]
        started = time.perf_counter()
        await create_all(mirror.member, "bare", values)
        bare.append(OBJECTS / (await arrivals.of(values) - started))
    base, rate = statistics.median(bare), statistics.median(reflected)
    print(f"\n{OBJECTS} objects, median of {rounds} rounds (target: at least {MIN_RATE_SHARE:.0%})")
    print(f"  Bare creates over {CONNECTIONS} connections  {base:6.0f} /s")
    share = rate / base
    print(f"  {'Reflected':<34}{rate:6.0f} /s  {share:.0%}  {verdict(share >= MIN_RATE_SHARE)}")


async def measure(fleet, rounds):
    mirror, arrivals = Mirror(fleet), Arrivals()
    await mirror.offload()
    listed = await mirror.member.call("GET", CONFIG_MAPS.path("default"))
    following = asyncio.create_task(arrivals.follow(mirror.member, listed["metadata"]["resourceVersion"]))
    try:
        await measure_latency(mirror, arrivals)
        await measure_rate(fleet, arrivals, rounds)
    finally:
        following.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await following

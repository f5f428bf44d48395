"""The watcher's events a second, beside `kubernetes.aio`'s own Watch with models, on the same Pods.

Each watches through a front that holds the events back until every Pod has changed, so the API server's
pace is in neither figure. The watcher's time ends when NATS has stored the last one.
"""

import asyncio
import gc
import re
import statistics

from kubernetes.aio import client, config, watch

from sandfleet.bus.streams import stream_info
from sandfleet.kube.resource import PODS
from sandfleet.messages.subjects import objects_stream
from sandfleet.runtime.discovery import service_names
from tests.bench.report import timed, verdict
from tests.bench.sides import Sides
from tests.support.front import Front
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import name_of

POD_COUNT = 2000
CONNECTIONS = 16
POLL_SECONDS = 0.01
LEAST = 5
BETWEEN_CHUNKS = re.compile(rb"\r\n[0-9a-f]+\r\n")


class Yardstick:
    def __init__(self):
        self.events = 0

    async def watch_pods(self, kubeconfig, namespace):
        await config.load_kube_config(kubeconfig)
        async with client.ApiClient() as api, watch.Watch() as watching:
            async for event in watching.stream(
                client.CoreV1Api(api).list_namespaced_pod, namespace, resource_version="0"
            ):
                assert isinstance(event["object"], client.V1Pod)
                self.events += 1


async def touch(world, names, mark):
    names = iter(names)

    async def connection():
        for name in names:
            await world.kube.patch(
                PODS, world.namespace, name, {"metadata": {"annotations": {"bench": mark}}}
            )

    await asyncio.gather(*(connection() for _ in range(CONNECTIONS)))


def held_changes(front):
    # A chunk can end in the middle of any word.
    return BETWEEN_CHUNKS.sub(b"", b"".join(data for _, data in front.held_events)).count(b'"MODIFIED"')


async def rate(front, count):
    """From the release of the held events until `count` has grown by all of them."""
    await eventually_equal(lambda: held_changes(front), POD_COUNT)
    goal = await count() + POD_COUNT

    async def handled():
        front.release_events()
        while await count() < goal:
            await asyncio.sleep(POLL_SECONDS)

    return POD_COUNT / await timed(asyncio.wait_for(handled(), 120))


async def measure(world, rounds):
    sides, yardstick, stack = Sides(world), Yardstick(), world.stack
    await sides.fill({"pool": POD_COUNT})
    names = [name_of(pod) for pod in await world.objects(PODS)]
    for name in stack.running():
        if name in service_names():
            await world.stop(name)

    async def published():
        return (await stream_info(world.bus, objects_stream("hub"))).last_sequence

    async def modelled():
        return yardstick.events

    async with Front.of(stack, "hub") as ours, Front.of(stack, "hub") as theirs:
        kubeconfigs = [
            front.write_kubeconfig(
                stack.directory / "clusters/hub/kubeconfig", stack.directory / "config" / name
            )
            for front, name in ((ours, "ours"), (theirs, "theirs"))
        ]
        watching = asyncio.create_task(yardstick.watch_pods(kubeconfigs[1], world.namespace))
        await eventually(
            lambda: yardstick.events == POD_COUNT or (watching.done() and watching.result()), 120
        )
        gc.freeze()
        rates = []
        for number in range(rounds):
            # Afresh, or its watch would run out while the events are held.
            await world.restart("watcher", kubeconfig=kubeconfigs[0], also_watch="v1/pods")
            await eventually(lambda: world.metric("watcher", "sandfleet_watcher_lists_total"))
            await sides.settle()
            ours.held_events, theirs.held_events = [], []
            await touch(world, names, str(number))
            rates.append((await rate(ours, published), await rate(theirs, modelled)))
        watching.cancel()
    watcher, library = map(statistics.median, zip(*rates, strict=True))
    print(f"{POD_COUNT} changes to Pods, median of {rounds} rounds (target: at least {LEAST}x)")
    print(f"  {'kubernetes.aio Watch':<22}{library:6.0f} /s")
    ratio = watcher / library
    print(f"  {'watcher, into NATS':<22}{watcher:6.0f} /s  {ratio:.1f}x  {verdict(ratio >= LEAST)}")

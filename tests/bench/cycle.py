"""Claim, release and refill without a pause, beside bare Pods and beside the released commit."""

import asyncio
import contextlib
import os
import secrets
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from sandfleet.devstack import Stack
from sandfleet.kube.resource import PODS
from sandfleet.resources.names import SANDBOXES
from tests.bench.cycle_costs import costs_of, print_costs
from tests.bench.report import verdict
from tests.support.released import RELEASE, SERVICES, released_runner
from tests.support.world import World, is_ready, name_of, pod_template

LEAST_SHARE, MOST_CPU = 0.45, 0.5
SIDES = ("bare", "released")
WARM_UP_CYCLES = 64
LOOK_SECONDS = 0.1
WAIT_SECONDS = 600
UP = """
import os, sys
from sandfleet.devstack import Stack, StackOptions
Stack(sys.argv[1]).up(StackOptions(services=sys.argv[2:], node="simulated", owner_pid=os.getppid()))
"""


async def in_turns(cycles, callers, cycle):
    """Gives each cycle a name of its own."""
    prefix, turns = secrets.token_hex(4), iter(range(cycles))

    async def caller():
        for turn in turns:
            await cycle(f"cycle-{prefix}-{turn}")

    await asyncio.gather(*(caller() for _ in range(callers)))


async def bare_cycles(world, namespace, cycles, callers):
    """Each caller creates a Pod, waits until it is ready, and deletes it. Returns when all are gone."""
    kube, ready, gone = world.kube, defaultdict(asyncio.Event), set()

    async def follow(version):
        watch = kube.watch(PODS, version, seconds=WAIT_SECONDS, namespace=namespace)
        async with contextlib.aclosing(watch):
            async for events in watch:
                for event in events:
                    if event["type"] == "DELETED":
                        gone.add(name_of(event["object"]))
                    elif is_ready(event["object"]):
                        ready[name_of(event["object"])].set()
                if len(gone) == cycles:
                    return
        raise AssertionError(f"only {len(gone)} of {cycles} Pods were gone in time")

    async def cycle(name):
        pod = await kube.create(PODS, {"metadata": {"name": name, "namespace": namespace}, **pod_template()})
        await ready[name].wait()
        await kube.delete(PODS, namespace, name, uid=pod["metadata"]["uid"])

    listed = await kube.call("GET", PODS.path(namespace))
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(follow(listed["metadata"]["resourceVersion"]))
        await in_turns(cycles, callers, cycle)


async def claim_cycles(world, size, cycles, callers):
    """Each caller claims and releases. Returns when only a full pool is left, with the lists that took."""
    looks = Counter()

    async def cycle(name):
        claimed = await world.claim(name, timeoutSeconds=60)
        assert claimed.get("status") == "claimed", claimed
        released = await world.ask("release", {"sandbox": claimed["sandbox"]["id"]})
        assert "error" not in released, released

    async def count(resource):
        looks["LIST", resource.group, resource.plural] += 1
        page = await world.kube.call("GET", resource.path(world.namespace), query={"limit": "1"})
        return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)

    async def is_over():
        [pool] = (await world.ask("pools", {"namespace": world.namespace}))["pools"]
        return pool["available"] == size and await count(SANDBOXES) == size and await count(PODS) == size

    await in_turns(cycles, callers, cycle)
    async with asyncio.timeout(WAIT_SECONDS):
        while not await is_over():
            await asyncio.sleep(LOOK_SECONDS)
    return looks


async def costs_of_claims(world, size, cycles, callers):
    await world.apply_pool(size)
    await world.wait_until_full(size)
    await claim_cycles(world, size, WARM_UP_CYCLES, callers)
    return await costs_of(world, lambda: claim_cycles(world, size, cycles, callers))


async def costs_of_bare_pods(world, cycles, callers):
    namespace = await world.new_namespace()
    await bare_cycles(world, namespace, WARM_UP_CYCLES, callers)
    return await costs_of(world, lambda: bare_cycles(world, namespace, cycles, callers))


@contextlib.asynccontextmanager
async def released_world():
    """The released code on today's NATS and Kubernetes."""
    with tempfile.TemporaryDirectory() as directory:
        stack = Stack(Path(directory, "stack"))
        world = World(stack, None)
        try:
            released_runner(Path(directory, "source"))("-c", UP, stack.directory, *SERVICES)
            yield await world.__aenter__()
        finally:
            await world.close()
            stack.down()


async def measure(world, size, cycles, callers, sides):
    print(
        f"{cycles} cycles by {callers} callers, with a pool of {size}, on {os.cpu_count()} cores", flush=True
    )
    ours = await costs_of_claims(world, size, cycles, callers)
    print_costs("Claims, releases and refills", ours, cycles)
    ratios = []
    if "bare" in sides:
        bare = await costs_of_bare_pods(world, cycles, callers)
        print_costs("Bare Pods", bare, cycles)
        share = bare.seconds / ours.seconds
        ratios.append(
            f"The rate beside bare Pods: {share:.0%} (target: at least {LEAST_SHARE:.0%})"
            f"  {verdict(share >= LEAST_SHARE)}"
        )
    if "released" in sides:
        await world.close()
        world.stack.down()
        async with released_world() as earlier:
            released = await costs_of_claims(earlier, size, cycles, callers)
        print_costs(f"The same with {RELEASE}", released, cycles)
        cpu = ours.services_cpu / released.services_cpu
        ratios.append(
            f"Our services' CPU beside {RELEASE}: {cpu:.2f}x (target: at most {MOST_CPU}x)"
            f"  {verdict(cpu <= MOST_CPU)}"
        )
    print("", *ratios, sep="\n")

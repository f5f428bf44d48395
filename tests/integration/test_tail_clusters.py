"""`sandfleet tail` over several clusters."""

import asyncio
import itertools
import json

from sandfleet.bus.streams import StreamSpec, ensure_stream
from sandfleet.runtime.events import Events


async def test_tail_follows_clusters_as_they_come_and_go(world):
    async def add():
        spec = StreamSpec(name="SANDFLEET_OBJECTS_east", subjects=("sandfleet.objects.east.>",))
        await ensure_stream(world.bus, spec)

    async def put(name):
        obj = {"kind": "Thing", "metadata": {"namespace": world.namespace, "name": name}, "status": "odd"}
        body = json.dumps({"type": "put", "cluster": "east", "object": obj}).encode()
        await world.bus.store(f"sandfleet.objects.east.example_com.v1.things.{world.namespace}.{name}", body)

    async def remove():
        await world.bus.call("$JS.API.STREAM.DELETE.SANDFLEET_OBJECTS_east")

    async def next_line():
        async with asyncio.timeout(60):
            return (await tail.stdout.readline()).decode().split()[1:5]

    command = ("sandfleet", "tail", "--objects", "-n", world.namespace, "--since", "10m")
    await world.full_pool(0)
    tail = await world.spawn(*command, "-f")
    assert await next_line() == ["hub", "put", "SandboxSet", f"{world.namespace}/pool"]
    await add()
    try:
        await put("first")
        assert await next_line() == ["east", "put", "Thing", f"{world.namespace}/first"]
        await remove()
        await add()
        await put("second")
        assert await next_line() == ["east", "put", "Thing", f"{world.namespace}/second"]
        await world.full_pool(0, "later")
        both, east, things, unknown = await asyncio.gather(
            world.run(*command),
            world.run(*command, "--cluster", "east"),
            world.run(*command, "--resource", "things.example.com"),
            world.run(*command, "--cluster", "west", expect=1),
        )
    finally:
        await remove()
    assert [line.split()[1] for line in both.splitlines()] == ["hub", "east", "hub"]
    assert east == things == both.splitlines(keepends=True)[1]
    assert "unknown cluster 'west'; the clusters are east, hub" in unknown


async def test_tail_names_an_events_cluster_and_knows_one_that_has_only_events(world):
    synchro, scaler = Events(world.bus, "cluster-synchro"), Events(world.bus, "pool-scaler")
    gone = f"gone-{world.namespace}"
    for events, cluster in itertools.product((synchro, scaler), ("hub", gone)):
        await events.emit_now("noted", "something", cluster=cluster, owner=world.owner)
    command = ("sandfleet", "tail", "--owner", world.owner, "--since", "10m")

    everything, narrowed, unknown = await asyncio.gather(
        world.run(*command),
        world.run(*command, "--cluster", gone),
        world.run(*command, "--cluster", "west", expect=1),
    )

    lines = everything.splitlines()
    assert [line.split()[3:-2] for line in lines] == [["hub"], [gone], [], [gone]]
    assert narrowed.splitlines() == lines[1::2]
    assert "unknown cluster 'west'" in unknown

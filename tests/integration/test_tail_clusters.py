"""`sandfleet tail` over several clusters."""

import asyncio
import itertools

import pytest

from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.runtime.telemetry.event_stream import Events
from tests.support.waiting import eventually_equal


async def test_tail_follows_clusters_as_they_come_and_go(fleet, clusters):
    command = ("sandfleet", "tail", "--objects", "-n", fleet.namespace, "--since", "10m")

    async def shows(cluster, name):
        wanted = [cluster, "put", "ConfigMap", f"{fleet.namespace}/{name}"]
        async with asyncio.timeout(60):
            while (line := await tail.stdout.readline()).decode().split()[1:] != wanted:
                assert line, await tail.stderr.read()

    tail = await fleet.spawn(*command, "-f")
    await clusters.put("first")
    await shows("member-1", "first")
    await clusters.apply()  # The same member, under a second name.
    await shows(clusters.name, "first")
    await fleet.kube.call("DELETE", PEDIA_CLUSTERS.path(name=clusters.name))
    await eventually_equal(clusters.has_stream, False)
    for member, name in (("member-2", "second"), ("member-1", "third")):
        await clusters.put(name, member=member)
        await shows(member, name)
    await fleet.apply_pool(0)
    await fleet.wait_until_full(0)

    everything, narrowed, pools, unknown = await asyncio.gather(
        fleet.run(*command),
        fleet.run(*command, "--cluster", "member-2"),
        fleet.run(*command, "--resource", "sandboxsets.agents.kruise.io"),
        fleet.run(*command, "--cluster", "west", expect=1),
    )

    in_order = ["first", "second", "third", "pool"]
    names = [line.split()[4].partition("/")[2] for line in everything.splitlines()]
    assert [name for name in names if name in in_order] == in_order
    assert {line.split()[1] for line in narrowed.splitlines()} == {"member-2"}
    assert [line.split()[1:4] for line in pools.splitlines()] == [["hub", "put", "SandboxSet"]]
    assert "unknown cluster 'west'; the clusters are hub, member-1, member-2" in unknown


@pytest.mark.system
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

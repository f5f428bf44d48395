"""A clean start puts no warning in `sandfleet tail`. conftest.py runs each test first on its stack."""

import json

from sandfleet.kube.resource import NODES
from sandfleet.resources.names import PEDIA_CLUSTERS
from tests.support.waiting import eventually_equal
from tests.support.world import condition, is_ready, name_of

ROUTINE = {
    "cluster_added",
    "cluster_ready",
    "resource_synced",
    "virtual_node_ready",
    "scaled_up",
    "sandbox_ready",
    "claimed",
}


async def warnings_after_a_first_claim(world):
    await world.full_pool(1)
    assert (await world.claim("first"))["status"] == "claimed"

    async def claims_told():
        return len(await world.events("claimed"))

    await eventually_equal(claims_told, 1)
    stored = await world.stored("SANDFLEET_EVENTS", "sandfleet.events.>")
    events = [(each.subject.rpartition(".")[2], json.loads(each.body)["data"]) for each in stored]
    return "\n".join(f"{kind}: {data}" for kind, data in events if kind not in ROUTINE)


async def test_one_cluster_starts_without_a_warning(live_world):
    assert await warnings_after_a_first_claim(live_world) == ""


async def test_a_fleet_starts_without_a_warning(fleet):
    async def unsettled():
        clusters = [each async for each in fleet.kube.items(PEDIA_CLUSTERS)]
        unsynced = [each for each in clusters if condition(each, "ResourcesSynced").get("status") != "True"]
        unready = [node async for node in fleet.kube.items(NODES) if not is_ready(node)]
        return [name_of(each) for each in (*unsynced, *unready)]

    await eventually_equal(unsettled, [])
    assert await warnings_after_a_first_claim(fleet) == ""

"""Announced demand, and the claimers' reports of demand."""

import asyncio
import json

import pytest

from sandfleet.client import Client, SandfleetError
from sandfleet.kube import Rejected
from sandfleet.resources.names import ANNOUNCEMENTS, TEMPLATE_BUILDS
from sandfleet.resources.sandboxes.floors import FLOORS_ANNOTATION
from tests.support.autoscalers import apply_autoscaler, wait_for_condition
from tests.support.builds import built_pool, stored_build
from tests.support.fleet_pools import FleetPool
from tests.support.pools import events_about
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import code


async def wait_for(world, announcement, *fields):
    """Its state, and how many are ready and used."""

    async def progress():
        found = await world.client.announcement(announcement)
        return found.state, found.ready, found.used

    await eventually_equal(progress, fields)
    return await world.client.announcement(announcement)


async def wait_until_let_go(world):
    async def floors():
        return (await world.pool())["metadata"].get("annotations", {}).get(FLOORS_ANNOTATION)

    await eventually_equal(floors, None)


async def test_announced_bursts_add_up_are_served_warm_and_are_not_refilled(world):
    client, here = world.client, {"namespace": world.namespace}
    await world.full_pool(1)
    command = f"sandfleet expect pool -n {world.namespace} --count 6 --in 5m --id Job_1 --wait -o json"
    made = json.loads(await world.run(*command.split()))["announcement"]
    assert (made["state"], made["ready"]) == ("ready", 6)
    assert made["clusters"] == [{"name": "hub", "share": 6, "ready": 6}]
    repeated = await client.expect("pool", count=6, in_seconds=300, id="Job_1", **here)
    assert repeated.plain()["dueAt"] == made["dueAt"]
    assert code(await world.ask("expect", {"id": "Job_1", "pool": "pool", "count": 7, **here})) == "conflict"

    with Client(world.stack.nats_url, owner=world.owner) as blocking:
        second = await asyncio.to_thread(blocking.expect, "pool", count=3, in_seconds=400, **here)
        await asyncio.to_thread(blocking.wait_for_announcement, second.id, timeout_seconds=60)
    later = await client.expect("pool", count=50, in_seconds=7200, **here)
    assert later.state == "scheduled"
    await world.scale(2)
    await world.wait_until_full(9)
    assert "Ready" in await world.run("kubectl", "get", "announcements", "-n", world.namespace)

    async def stock():
        return [pool.available for pool in await client.pools(world.namespace)]

    await eventually_equal(stock, [9])
    warm = await world.warm_names()
    await asyncio.gather(*(client.claim("pool", wait=False, **here) for _ in range(7)))
    await wait_for(world, "Job_1", "used", 0, 6)
    await wait_for(world, second.id, "ready", 2, 1)
    assert await world.warm_names() < warm
    assert "used" in await world.run("sandfleet", "announcements")
    await eventually_equal(lambda: world.metric("claimer", "sandfleet_pool_demand", **here), 7)
    assert await world.metric("claimer", "sandfleet_pool_claims_total", stock="warm", **here) == 7

    await world.scale(0)
    await world.run("sandfleet", "cancel-announcement", second.id)
    await wait_until_let_go(world)
    await world.wait_until_full(0)
    assert (await client.expect("pool", count=3, in_seconds=400, id=second.id, **here)).state == "cancelled"
    with pytest.raises(SandfleetError, match=r"wrong_state: .* is cancelled"):
        await client.wait_for_announcement(second.id)
    assert code(await world.claim("cold", wait=False)) == "no_stock"
    await eventually_equal(
        lambda: world.metric("claimer", "sandfleet_pool_claims_total", stock="cold", **here), 1
    )
    assert {event["owner"] for event in await world.some_events("announcement_ready", 2)} == {world.owner}

    async def reasons():
        return {"Ready", "Used", "Cancelled"} <= {
            e["reason"] for e in await events_about(world, "Announcement")
        }

    await eventually(reasons)


async def test_an_announcement_stays_within_its_limits_and_lapses(world):
    await world.apply_pool(0)
    await world.apply_pool(0, "scaled")
    await world.apply_pool(0, "mine", owner=world.owner)
    await world.apply_pool(0, "theirs", owner="somebody-else")
    await world.apply_owner(maxSandboxes=10, maxWarmSandboxes=2)
    await apply_autoscaler(world, "scaled", maxReplicas=3)
    await wait_for_condition(world, "scaled", "ScalingActive", "Active")
    body = {"id": "one", "pool": "pool", "namespace": world.namespace, "count": 4, "inSeconds": 7200}
    for fields, expected, words in [
        ({"count": 11}, "quota_exceeded", f"11 is over the maxSandboxes of {world.owner}, which is 10"),
        ({"pool": "scaled"}, "quota_exceeded", "maxReplicas of the PoolAutoscaler of scaled, which is 3"),
        ({"pool": "mine"}, "quota_exceeded", f"maxWarmSandboxes of {world.owner}, which is 2"),
        ({"pool": "theirs"}, "unknown_pool", "has no pool theirs"),
        ({"pool": None, "template": "none"}, "not_found", "does not exist"),
        ({"namespace": "elsewhere"}, "forbidden", "may not claim in namespace elsewhere"),
        ({"holdSeconds": 3601}, "invalid", "holdSeconds"),
        ({"template": "both"}, "invalid", "exactly one of pool and template"),
    ]:

        async def refusal(fields=fields):
            # A slow first verdict is told to the repeat.
            return (await world.ask("expect", body | fields)).get("error")

        error = await eventually(refusal)
        assert (error["code"], words in error["message"]) == (expected, True), error
    assert await world.objects(ANNOUNCEMENTS) == []
    assert code(await world.ask("expect", body)) is None
    for verb in ("announcement", "cancel-announcement"):
        assert code(await world.ask(verb, {"id": "one"}, "somebody-else")) == "not_found"

    await world.apply_owner(namespaces=["elsewhere-*"])
    await wait_for(world, "one", "cancelled", 0, 0)

    with pytest.raises(Rejected, match="holdSeconds"):
        await world.apply(
            ANNOUNCEMENTS, "Announcement", "long", spec={"pool": "pool", "count": 2, "holdSeconds": 9999}
        )
    await world.apply(ANNOUNCEMENTS, "Announcement", "by-kubectl", spec={"pool": "pool", "count": 2})
    await world.wait_until_full(2)
    await world.kube.patch(ANNOUNCEMENTS, world.namespace, "by-kubectl", {"spec": {"holdSeconds": 1}})
    await world.some_events("announcement_lapsed")
    await world.wait_until_full(0)


async def test_an_announcement_for_a_template_follows_a_rebuild(world):
    for name in ("tpl-old", "tpl-new"):
        await built_pool(world, name, world.owner)
    old = await stored_build(world, world.owner, "tpl-old", "default")
    await world.client.expect(template="app", count=2, id="app", namespace=world.namespace)
    assert (await wait_for(world, "app", "ready", 2, 0)).pool == "tpl-old"
    await stored_build(world, world.owner, "tpl-new", "default")
    await world.delete(TEMPLATE_BUILDS, old)
    await world.wait_until_full(2, "tpl-new")
    await world.wait_until_full(0, "tpl-old")
    await world.client.claim(template="app", namespace=world.namespace)
    assert (await wait_for(world, "app", "ready", 1, 1)).pool == "tpl-new"


async def test_the_share_of_a_cordoned_or_full_cluster_moves_and_outlasts_a_restart(fleet):
    async def shares():
        return [(each.share, each.ready) for each in (await fleet.client.announcement("burst")).clusters]

    async with FleetPool(fleet) as pool:
        await pool.apply(0, "*=0")
        await pool.wait_for_stock(0, 0, 0)
        await fleet.client.expect("pool", count=3, id="burst", namespace=fleet.namespace)
        await eventually_equal(shares, [(1, 1)] * 3)

        await fleet.apply_quota("full", {"pods": "1"})
        await fleet.restart("pool-autoscaler")
        await pool.annotate_member("member-1", "sandfleet.io/cordoned", "true")
        await eventually_equal(shares, [(1, 1), (0, 0), (2, 2)])
        ready = await wait_for(fleet, "burst", "ready", 3, 0)
        problems = [(each.problem or "").partition(":")[0] for each in ready.clusters]
        assert problems == ["WaitingForCapacity", "Cordoned", ""]

        await pool.annotate_member("member-2", "sandfleet.io/cordoned", "true")
        await wait_for(fleet, "burst", "blocked", 1, 0)
        with pytest.raises(
            SandfleetError, match=r"no_stock: 1 of 3 are ready; .*exceeded quota.*member-2: Cordoned"
        ):
            await fleet.client.wait_for_announcement("burst")
        await fleet.client.cancel_announcement("burst")
        await wait_until_let_go(fleet)
        await pool.wait_for_stock(0, 0, 0)
        left = await fleet.pool()
        assert (left["spec"]["replicas"], left["metadata"]["annotations"]["sandfleet.io/replicas"]) == (
            0,
            "*=0",
        )

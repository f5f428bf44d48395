"""The pool autoscaler on real servers. Its decisions over time are in tests/unit/test_autoscaling.py."""

import asyncio
import signal

import pytest

from sandfleet.cli.observe.doctor import autoscalers as doctor
from sandfleet.kube import KubeError
from sandfleet.kube.resource import EVENTS
from sandfleet.messages import demand
from sandfleet.messages.demand import DemandReport, PoolDemand
from sandfleet.resources.names import ANNOUNCEMENTS, POOL_AUTOSCALERS, SANDBOX_SETS
from sandfleet.resources.sandboxes.autoscaling import default_autoscaler
from tests.support.autoscalers import (
    SERVICE,
    apply_autoscaler,
    size_of,
    wait_for_condition,
    wait_for_resize,
    wait_for_size,
)
from tests.support.fleet_pools import FleetPool
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import UNSCHEDULABLE, pod_template

SLOW = pod_template(readinessProbe={"tcpSocket": {"port": 80}, "initialDelaySeconds": 1})


def cron(schedule, size=1, name="one", **more):
    return {"name": name, "schedule": schedule, "targetReplicas": size, **more}


async def report(world, pool, **counts):
    counted = PoolDemand(namespace=world.namespace, pool=pool, cluster="hub", **counts)
    await world.nats.publish(demand.SUBJECT, DemandReport(claimer="test", pools=[counted]).encode())


async def phases(world):
    return sorted(each.get("status", {}).get("phase", "") for each in await world.objects(ANNOUNCEMENTS))


@pytest.mark.system
async def test_autoscalers_of_every_policy_work_side_by_side(world):
    """Together, since the capacity policy alone samples for 15 s."""
    async with asyncio.TaskGroup() as checks:
        for check in (
            _refusals,
            _bounds_and_conflicts,
            _cron,
            _capacity,
            _demand,
            _beside_an_announcement,
            _budget,
        ):
            checks.create_task(check(world))


async def _refusals(world):
    for spec, cause in (
        ({"minReplicas": 101}, "at most maxReplicas"),
        ({"maxReplicas": 0}, "spec.maxReplicas"),
        ({"scaleTargetRef": {"kind": "Deployment", "name": "x"}}, '"SandboxSet"'),
        ({"capacityPolicy": {"targetAvailable": "50%"}}, "minReplicas must be at least 1"),
        ({"capacityPolicy": {"targetAvailable": 1, "tolerance": "many"}}, "or a percentage"),
        ({"capacityPolicy": {"targetAvailable": -1}}, "a count of 0 or more"),
        ({"capacityPolicy": {"targetAvailable": 1}, "demandPolicy": {}}, "not both"),
        ({"demandPolicy": {"targetWarmPercent": 100}}, "targetWarmPercent"),
        ({"cronPolicies": [cron("0 24 * * *")]}, "a minute, hour"),
        ({"cronPolicies": [cron("0 0 9 * * *")]}, "a minute, hour"),
        ({"cronPolicies": [cron("0 9 * * *", timeZone="Mars/Olympus")]}, "IANA time zone"),
        ({"cronPolicies": [cron("0 9 * * *")] * 2}, "uplicate"),
    ):
        with pytest.raises(KubeError, match=cause):
            await apply_autoscaler(world, "refused", **spec)


async def _bounds_and_conflicts(world):
    await apply_autoscaler(world, "bounded", minReplicas=2, maxReplicas=3)
    await wait_for_condition(world, "bounded", "AbleToScale", "FailedGetTarget")
    await world.apply_pool(0, "bounded")
    await wait_for_resize(world, "bounded", "TooFewReplicas", "from 0 to 2: minReplicas is 2")
    await apply_autoscaler(world, "bounded", "younger", maxReplicas=1)
    await wait_for_condition(world, "younger", "ScalingActive", "ConflictingAutoscaler")

    await apply_autoscaler(world, "bounded", minReplicas=3, maxReplicas=3, suspend=True)
    status = await wait_for_condition(world, "bounded", "ScalingActive", "Suspended")
    assert (status["suspended"], await size_of(world, "bounded")) == (True, 2)
    await world.delete(POOL_AUTOSCALERS, "bounded")
    await wait_for_size(world, 1, "bounded")

    async def reasons():
        return {each["reason"] for each in await world.objects(EVENTS)} >= {
            "FailedGetScale",
            "ScaledUp",
            "ScaledDown",
        }

    await eventually(reasons)


async def _cron(world):
    await world.apply_pool(0, "timed")
    policies = [cron("* * * * *", 2, timeZone="Asia/Kathmandu"), cron("0 0 30 feb *", name="never")]
    await apply_autoscaler(world, "timed", cronPolicies=policies)
    status = await wait_for_condition(world, "timed", "ScalingActive", "InvalidCronPolicy")
    assert [each["name"] for each in status["appliedCronPolicies"]] == ["one"]
    findings = await doctor.check(world.kube)
    assert f"InvalidCronPolicy: {world.namespace}/timed" in [each.found for each in findings]
    await wait_for_resize(world, "timed", "Cron", "from 0 to 2")


async def _capacity(world):
    await world.apply_pool(0, "stocked")
    await apply_autoscaler(world, "stocked", capacityPolicy={"targetAvailable": 2})
    await wait_for_resize(world, "stocked", "Capacity", "from 0 to 2: 0 available")


async def _demand(world):
    pool = await world.apply_pool(0, template=SLOW)
    autoscaler = default_autoscaler(pool)
    autoscaler["spec"]["demandPolicy"]["scaleToZeroAfterSeconds"] = 3
    await world.kube.create(POOL_AUTOSCALERS, autoscaler)
    await wait_for_condition(world, "pool", "ScalingActive", "Active")

    assert (await world.claim("first", createOnNoStock=True))["status"] == "claimed"
    await wait_for_resize(world, "pool", "Demand", "from 0 to 1")
    replies = await asyncio.gather(*(world.claim(f"job-{number}") for number in range(8)))
    assert {reply["status"] for reply in replies} == {"claimed"}

    async def has_grown_and_gone_to_zero():
        events = await wait_for_resize(world, "pool", "Idle", "to 0: no claim in the last 3 s")
        sizes = [int(each["message"].split(":")[0].split()[-1]) for each in events]
        status = await wait_for_condition(world, "pool", "ScalingActive", "Active")
        return max(sizes) > 1 and sizes[-1] == 0 and status.get("readySeconds", 0) >= 0.5

    await eventually(has_grown_and_gone_to_zero)
    await eventually_equal(world.warm_names, set())
    await world.delete(SANDBOX_SETS, "pool")
    await world.wait_until_gone(POOL_AUTOSCALERS, "pool")


async def _beside_an_announcement(world):
    """One owner's announcement does not hide the others' claims, and cannot warm a pool of theirs."""

    async def grows_with_claims():
        await report(world, "shared", claims=20, warm=20, served={"busy": 20})
        return await size_of(world, "shared") == 3

    await world.apply_pool(0, "shared")
    await apply_autoscaler(world, "shared", maxReplicas=3, demandPolicy={})
    spec = {"pool": "shared", "count": 2, "owner": "absent"}
    await world.apply(ANNOUNCEMENTS, "Announcement", "unused", spec=spec)
    await eventually_equal(lambda: phases(world), ["Ready"])
    await eventually(grows_with_claims)
    await world.kube.patch(SANDBOX_SETS, world.namespace, "shared", {"spec": {"owner": "busy"}})
    await eventually_equal(lambda: phases(world), ["Blocked"])


async def _budget(world):
    async def sizes():
        return [await size_of(world, name) for name in ("fixed", "small", "large", "larger")]

    await world.apply_owner("payer", maxWarmSandboxes=8)
    await world.apply_pool(1, "fixed", owner="payer")
    for name, wanted in (("larger", 9), ("large", 5), ("small", 1)):
        await world.apply_pool(0, name, owner="payer")
        await apply_autoscaler(world, name, minReplicas=wanted, demandPolicy={})
    await eventually_equal(sizes, [1, 1, 3, 3])
    await wait_for_condition(world, "large", "ScalingLimited", "OwnerBudget")
    await world.apply_owner("payer", maxWarmSandboxes=4)
    await eventually_equal(sizes, [1, 1, 1, 1])


async def test_a_new_leader_keeps_a_warm_pool_for_a_while_and_scales_nothing_while_stale(world):
    def metric(name, **labels):
        return world.metric(SERVICE, f"sandfleet_{name}", **labels)

    async def is_unready():
        return not await world.is_ready(SERVICE)

    async def has_heard_of_more_than(count):
        return await metric("reconciles_total", controller="", result="stale") > count

    await world.apply_pool(4, template=UNSCHEDULABLE)
    await apply_autoscaler(world, demandPolicy={})
    await world.restart(SERVICE, stale_seconds=1)
    await eventually_equal(lambda: metric("autoscaler_wanted_replicas", namespace=world.namespace), 4)

    world.signal("watcher", signal.SIGSTOP)
    await eventually(is_unready)
    for waiting in (50, 0):
        before = await metric("reconciles_total", controller="", result="stale")
        await report(world, "pool", waiting=waiting)
        await eventually(lambda before=before: has_heard_of_more_than(before))
    assert (await world.pool())["metadata"]["generation"] == 1

    # These are first seen together, and only one fits maxReplicas.
    for name in ("one", "other"):
        spec = {"pool": "pool", "count": 60, "inSeconds": 7200}
        await world.apply(ANNOUNCEMENTS, "Announcement", name, spec=spec)
    world.signal("watcher", signal.SIGCONT)
    await eventually_equal(lambda: phases(world), ["Refused", "Scheduled"])
    await apply_autoscaler(world, demandPolicy={"scaleToZeroAfterSeconds": 1})
    await wait_for_resize(world, "pool", "Idle", "to 0")


async def test_the_demand_policy_warms_the_cluster_that_claims_ask_for(fleet):
    async with FleetPool(fleet) as pool:
        await pool.apply(0)
        await apply_autoscaler(fleet, maxReplicas=1, demandPolicy={})
        await pool.wait_for_stock(0, 0, 0)
        await wait_for_condition(fleet, "pool", "ScalingActive", "Active")

        assert (await fleet.claim("far", clusters=["member-2"]))["status"] == "claimed"

        await pool.wait_for_stock(0, 0, 1)
        assert (await fleet.pool())["metadata"]["annotations"]["sandfleet.io/replicas"] == "member-2=1,*=0"

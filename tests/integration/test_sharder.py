"""ShardingConfigs, and rollouts to pods that cannot reload."""

import json

import pytest

from sandfleet.kube import Resource
from sandfleet.kube.resource import CONFIG_MAPS, EVENTS, NAMESPACES, PODS
from sandfleet.resources.names import SHARDING_CONFIGS, SYSTEM_NAMESPACE
from sandfleet.resources.sharding.ledger import Ledger, ledger_name
from sandfleet.resources.sharding.slices import BUCKET_LABEL, PROXY_LABEL, namespace_labels
from tests.support.mirrors import until
from tests.support.proxied_pods import LOCK, ProxiedPods
from tests.support.shards import Sharding
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition, name_of, pod_template

STATEFUL_SETS = Resource("apps", "v1", "statefulsets")
BUDGETS = Resource("policy", "v1", "poddisruptionbudgets")
APP = {"matchLabels": {"app": "op"}}
OPERATOR = {"selector": APP, "controller": {"leaderElectionName": LOCK}}


@pytest.fixture
async def sharding(world):
    async with Sharding(world, world.namespace) as handle:
        yield handle
    await world.kube.call("DELETE", STATEFUL_SETS.path(world.namespace))


async def deploy(world, sharding, size, replicas):
    template = pod_template() | {"metadata": {"labels": {"app": "op", PROXY_LABEL: "true"}}}
    spec = {
        "replicas": size * replicas,
        "podManagementPolicy": "Parallel",
        "selector": APP,
        "template": template,
    }
    await world.apply(STATEFUL_SETS, "StatefulSet", "op", spec=spec)
    await sharding.resize(size, replicas, OPERATOR, targetStatefulSet="op")
    return await sharding.wait_for(members=size * replicas)


def buckets(*numbers):
    return [
        {
            "selector": {
                "matchExpressions": [
                    {"key": BUCKET_LABEL, "operator": "In", "values": list(map(str, numbers))}
                ]
            }
        }
    ]


async def test_a_root_keeps_its_children_and_an_invalid_one_changes_nothing(world, sharding):
    async def children():
        found = await world.objects(
            SHARDING_CONFIGS, f"ctrlmesh.kusionstack.io/auto-sharding-root={sharding.name}"
        )
        return {name_of(child): child["spec"] for child in found}

    canary = {"replicas": 1, "inNamespaces": ["trial"]}
    await sharding.resize(
        2, 2, OPERATOR | {"webhook": {"port": 1}}, prefix="op", targetStatefulSet="op", canary=canary
    )
    root = await sharding.wait_for("NoMembers")
    names = ["op-0-canary", "op-1-normal", "op-2-normal"]
    assert root["status"]["root"]["childShardingConfigs"] == names
    assert "spec.webhook" in condition(root, "FieldsIgnored")["message"]
    before = await children()
    assert before["op-2-normal"]["selector"]["matchExpressions"][0]["values"] == ["op-3", "op-4"]
    wanted = namespace_labels(world.namespace).items()
    await until(
        lambda: world.kube.get(NAMESPACES, "", world.namespace),
        lambda it: wanted <= it["metadata"]["labels"].items(),
    )

    await world.kube.patch(SHARDING_CONFIGS, world.namespace, "op-1-normal", {"spec": {"limits": buckets(1)}})
    await world.delete(SHARDING_CONFIGS, "op-2-normal")
    await eventually_equal(children, before)

    await sharding.resize(33)
    assert "from 1 to 32" in condition(await sharding.wait_for("InvalidConfig"), "Valid")["message"]
    await sharding.apply("rival", controller=OPERATOR["controller"], limits=buckets(31))
    assert "bucket 31" in condition(await sharding.wait_for("Overlapping", "rival"), "Valid")["message"]
    assert await children() == before

    await sharding.resize(2, disable=True)
    await sharding.wait_for("Disabled")
    await sharding.wait_for("NoMembers", "rival")
    await eventually_equal(children, {})


@pytest.mark.system
async def test_a_rollout_keeps_its_order_with_a_silent_pod_and_a_killed_sharder(world, sharding):
    await world.restart("sharder", silent_pod_seconds=3600)  # It stays blocked while the test looks.
    async with ProxiedPods(world) as pods:
        await deploy(world, sharding, 2, 2)

        async def roles():
            [shown] = json.loads(await world.run("sandfleet", "shards", "-n", world.namespace, "-o", "json"))[
                "configs"
            ]
            return [member["role"] for member in shown["members"]]

        await eventually_equal(roles, ["Leader", "Follower"] * 2)
        old, earlier = set(pods.reports), len(await sharding.told())

        await world.kube.patch(
            PODS, world.namespace, "op-1", {"metadata": {"finalizers": ["example.com/slow"]}}
        )
        pods.silence("op-3")
        await sharding.resize(4, 1, OPERATOR, targetStatefulSet="op")
        await sharding.wait_for("RollingOut", blocker="op-3 is silent")
        assert set(pods.reports) == old
        assert "Blocked: op-3 is silent" in await world.run("sandfleet", "shards", "-n", world.namespace)
        await world.restart("sharder", silent_pod_seconds=10)

        async def told_of(type_):
            return [member for kind, member, _ in await sharding.told() if kind == type_]

        await sharding.wait_for("RollingOut", blocker="op-1 is terminating")
        await eventually(lambda: told_of("member_gone"))
        await world.kill("sharder")
        await world.start("sharder", silent_pod_seconds=10)
        await eventually(lambda: len(pods.reports.keys() - old) == 1)
        await sharding.wait_for("RollingOut", blocker="op-3 waits for op-2 to let go of bucket 24")
        await world.kube.patch(PODS, world.namespace, "op-1", {"metadata": {"finalizers": None}})
        await sharding.wait_for(members=4)
        assert old.isdisjoint(pods.reports)

    await until(sharding.told, lambda told: told[-1][0] == "rollout_done")
    steps = [(type_, member) for type_, member, _ in (await sharding.told())[earlier:]]

    def at(type_, *ordinals):
        return [steps.index((type_, f"op-{ordinal}")) for ordinal in ordinals]

    assert max(at("spec_updated", 0, 1, 2)) < min(at("pod_deleted", 1, 3))
    assert max(at("member_gone", 1, 3)) < min(at("pod_deleted", 0, 2))
    assert max(at("member_gone", 0)) < min(at("spec_dispatched", 0, 1))
    assert max(at("member_gone", 2)) < min(at("spec_dispatched", 2, 3))
    shown = await world.run(
        "sandfleet", "tail", "--since", "5m", "--service", "sharder", "-n", world.namespace
    )
    for line in ("op-3: is deleted: this follower is silent", "op-0: is deleted: this leader cannot load"):
        assert line in shown

    async def reasons():
        return {event["reason"] for event in await world.objects(EVENTS) if "uccessfully" in event["reason"]}

    await eventually_equal(
        reasons, {f"Successfully{deed}" for deed in ("DispatchProto", "UpdateProto", "DeletePod")}
    )


@pytest.mark.system
async def test_an_invalid_config_costs_no_pod_and_still_places_new_ones(world, sharding):
    async with ProxiedPods(world) as pods:
        await deploy(world, sharding, 1, 1)
        [old] = pods.reports
        await sharding.resize(33)
        await sharding.wait_for("InvalidConfig")
        await world.delete(PODS, "op-0")
        await eventually(lambda: old not in pods.reports and any(r.current for r in pods.reports.values()))

        async def hashes():
            members = (await sharding.get())["status"].get("members", ())
            return [member.get("currentHash") for member in members]

        [(new, report)] = pods.reports.items()
        await eventually_equal(hashes, [report.current.hash])
        await sharding.resize(33, 1, OPERATOR, targetStatefulSet="op")
        await sharding.wait_for("InvalidConfig")
        place = (CONFIG_MAPS, SYSTEM_NAMESPACE, ledger_name(world.namespace, SYSTEM_NAMESPACE))
        await world.kube.call("DELETE", CONFIG_MAPS.path(*place[1:]))
        await until(lambda: world.kube.get(*place), lambda it: it and Ledger.of(it).entries[new].granted)
        assert await world.events("pod_deleted") == []


@pytest.mark.system
async def test_the_pods_of_a_deleted_config_are_stopped_within_their_disruption_budget(world, sharding):
    async with ProxiedPods(world) as pods:
        await deploy(world, sharding, 1, 1)
        [old] = pods.reports
        await world.apply(BUDGETS, "PodDisruptionBudget", "op", spec={"selector": APP, "maxUnavailable": 0})
        await until(
            lambda: world.kube.get(BUDGETS, world.namespace, "op"),
            lambda it: it["status"].get("currentHealthy"),
        )
        await sharding.resize(2, 1, OPERATOR, targetStatefulSet="op")
        await sharding.wait_for("RollingOut", blocker="op-0 cannot be deleted: Cannot evict pod")

        await world.delete(SHARDING_CONFIGS, sharding.name)
        assert list(pods.reports) == [old]
        await world.delete(BUDGETS, "op")
        await eventually(lambda: pods.reports and old not in pods.reports)
        assert [report.current for report in pods.reports.values()] == [None]

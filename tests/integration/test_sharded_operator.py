"""An operator that we did not write, split by the real sharder behind the shard-proxy."""

import itertools
import secrets

import pytest

from sandfleet.kube import Resource
from sandfleet.kube.resource import LEASES, NAMESPACES, PODS
from sandfleet.resources.names import SHARDING_CONFIGS
from sandfleet.resources.sharding.slices import BUCKETS, bucket_of
from tests.support.sharded_operator import (
    NAME,
    STATEFUL_SETS,
    controller_log,
    deploy_operator,
    stop_the_stacks_deployment_controller,
    synced_in,
)
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition, name_of, pod_template

pytestmark = pytest.mark.system

DEPLOYMENTS, REPLICA_SETS = (Resource("apps", "v1", plural) for plural in ("deployments", "replicasets"))
POD_NAMES = [f"{NAME}-{ordinal}" for ordinal in range(4)]


@pytest.fixture
async def namespaces(live_world):
    """One in each quarter of the buckets."""
    candidates = (f"test-{secrets.token_hex(4)}" for _ in itertools.count())
    names = [next(n for n in candidates if bucket_of(n) * 4 // BUCKETS == quarter) for quarter in range(4)]
    for name in names:
        await live_world.kube.create(NAMESPACES, {"metadata": {"name": name}})
    yield names
    for resource in (STATEFUL_SETS, SHARDING_CONFIGS):
        await live_world.kube.call("DELETE", resource.path(live_world.namespace))
    for name in names:
        await live_world.kube.call("DELETE", DEPLOYMENTS.path(name))


async def split(world, shards):
    """Returns each shard's leading pod, by its Lease, once the config's status agrees."""
    resources = [{"apiGroups": ["", "apps"], "resources": ["deployments", "replicasets", "pods"]}]
    root = {
        "prefix": NAME,
        "targetStatefulSet": NAME,
        "auto": {"shardingSize": shards, "everyShardReplicas": len(POD_NAMES) // shards},
        "resourceSelector": [{"relateResources": resources}],
    }
    spec = {"selector": {"matchLabels": {"app": NAME}}, "controller": {"leaderElectionName": NAME}}
    applied = await world.apply(SHARDING_CONFIGS, "ShardingConfig", NAME, spec=spec | {"root": root})

    async def leaders():
        config = await world.kube.get(SHARDING_CONFIGS, world.namespace, NAME)
        status = config.get("status", {})
        assert status.get("observedGeneration") == applied["metadata"]["generation"]
        assert condition(config).get("reason") == "RolledOut", status
        assert [member["name"] for member in status["members"]] == POD_NAMES, status
        leading = {each["shard"]: each["name"] for each in status["members"] if each["role"] == "Leader"}
        holders = {
            name_of(lease): lease["spec"]["holderIdentity"].partition("_")[0]
            for lease in await world.objects(LEASES)
        }
        names = [f"{NAME}-{number + 1}-normal" for number in range(shards)]
        assert list(leading) == names, status
        assert holders == {f"{NAME}---{shard}": pod for shard, pod in leading.items()}
        return list(leading.values())

    return await eventually(leaders, 120)


async def who_handles(world, namespaces, name):
    """Makes a Deployment in each namespace, and returns the pods that have worked on each."""
    template = pod_template() | {"metadata": {"labels": {"app": name}}}
    spec = {"replicas": 1, "selector": {"matchLabels": {"app": name}}, "template": template}
    for namespace in namespaces:
        await world.apply(DEPLOYMENTS, "Deployment", name, namespace, spec=spec)
    for namespace in namespaces:

        async def available(namespace=namespace):
            deployment = await world.kube.get(DEPLOYMENTS, namespace, name)
            return deployment["status"].get("availableReplicas")

        await eventually_equal(available, 1)
        assert len(await world.objects(REPLICA_SETS, f"app={name}", namespace)) == 1
    synced = {pod: synced_in(controller_log(world, pod)) for pod in POD_NAMES}
    return [[pod for pod in POD_NAMES if (namespace, name) in synced[pod]] for namespace in namespaces]


async def test_a_real_operator_is_split_in_two_and_then_in_four(live_world, namespaces, tmp_path):
    world = live_world

    async def pod_uids():
        return {pod["metadata"]["uid"] for pod in await world.objects(PODS)}

    await stop_the_stacks_deployment_controller(world)
    await deploy_operator(world, len(POD_NAMES), tmp_path)
    first, second = await split(world, 2)
    assert (first in POD_NAMES[:2], second in POD_NAMES[2:]) == (True, True)
    assert await who_handles(world, namespaces, "before") == [[first], [first], [second], [second]]

    await world.stop("sharder")
    assert await who_handles(world, namespaces, "meanwhile") == [[first], [first], [second], [second]]
    await world.start("sharder")

    old_pods = await pod_uids()
    assert await split(world, 4) == POD_NAMES
    assert not old_pods & await pod_uids()
    deleted = [each["object"].removeprefix("Member/") for each in await world.some_events("pod_deleted", 4)]
    assert (sorted(deleted), set(deleted[2:])) == (POD_NAMES, {first, second})
    assert await who_handles(world, namespaces, "after") == [[pod] for pod in POD_NAMES]

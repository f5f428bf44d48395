"""PoolAutoscalers in a test's namespace."""

from sandfleet.resources.names import POOL_AUTOSCALERS
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition

SERVICE = "pool-autoscaler"


async def apply_autoscaler(world, pool="pool", name=None, **spec):
    spec = {"scaleTargetRef": {"kind": "SandboxSet", "name": pool}, "maxReplicas": 100, **spec}
    return await world.apply(POOL_AUTOSCALERS, "PoolAutoscaler", name or pool, spec=spec)


async def size_of(world, pool="pool"):
    return (await world.pool(pool))["spec"]["replicas"]


async def wait_for_size(world, size, pool="pool"):
    await eventually_equal(lambda: size_of(world, pool), size)


async def wait_for_condition(world, name, type_, reason):
    """Returns the autoscaler's status."""

    async def status():
        autoscaler = await world.kube.get(POOL_AUTOSCALERS, world.namespace, name)
        assert condition(autoscaler, type_).get("reason") == reason, autoscaler.get("status")
        return autoscaler["status"]

    return await eventually(status)


async def wait_for_resize(world, pool, reason, saying=""):
    async def matching():
        events = [each for each in await world.events("pool_resized") if each["pool"] == pool]
        assert any(each["reason"] == reason and saying in each["message"] for each in events), events
        return events

    return await eventually(matching)

"""Writes TrafficPolicies, and waits for their conditions."""

from sandfleet.resources import conditions
from sandfleet.resources.names import GLOBAL_TRAFFIC_POLICIES, TRAFFIC_POLICIES
from tests.support.waiting import eventually

REJECT_ALL = {"action": "reject"}


def _place(world, is_global):
    return (GLOBAL_TRAFFIC_POLICIES, "") if is_global else (TRAFFIC_POLICIES, world.namespace)


async def apply_policy(world, name, *rules, labels=None, is_global=False, **spec):
    resource, namespace = _place(world, is_global)
    policy = {
        "apiVersion": resource.api_version,
        "kind": "GlobalTrafficPolicy" if is_global else "TrafficPolicy",
        "metadata": {"namespace": namespace, "name": name},
        "spec": {"selector": {"matchLabels": labels or {}}, "egress": {"rules": list(rules)}, **spec},
    }
    return await world.kube.apply(resource, policy)


async def delete_policy(world, name, *, is_global=False):
    resource, namespace = _place(world, is_global)
    await world.kube.call("DELETE", resource.path(namespace, name))


async def programmed(world, name, reason="Programmed", *, is_global=False):
    """Returns the condition, once it has that reason and is about the present spec."""

    async def current():
        resource, namespace = _place(world, is_global)
        policy = await world.kube.get(resource, namespace, name)
        found = conditions.find(policy.get("status", {}), "Programmed")
        is_current = found.get("observedGeneration") == policy["metadata"]["generation"]
        return is_current and found["reason"] == reason and found

    return await eventually(current)

"""The local node has no user namespaces to refuse, so tests/e2e has the refusals of a real one."""

from sandfleet.cli.observe.doctor import user_namespaces
from sandfleet.kube.resource import NAMESPACES
from tests.support.waiting import eventually
from tests.support.world import pod_template


async def test_pod_securitys_refusal_of_root_is_named_by_the_pool_and_the_doctor(world):
    async def enforce(level):
        labels = {"pod-security.kubernetes.io/enforce": level}
        await world.kube.patch(NAMESPACES, "", world.namespace, {"metadata": {"labels": labels}})

    async def refused():
        return [each for each in await user_namespaces.check(world.bus) if world.namespace in each.found]

    await enforce("restricted")
    spec = pod_template()["spec"] | {"hostUsers": False, "securityContext": {"runAsUser": 0}}
    await world.apply_pool(1, template={"spec": spec})

    said = await world.wait_for_reason("WaitingForCapacity", saying="UserNamespaceUnavailable")
    assert "enforce=baseline" in said["message"]
    [finding] = await eventually(refused)
    assert finding.verdict == "failed" and "enforce=baseline" in finding.advice

    await enforce("baseline")
    await world.wait_until_full(1)

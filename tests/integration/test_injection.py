"""The runtime agent-runtime, as far as the local stack shows it. tests/e2e runs it in real containers."""

import pytest

from tests.support.agent_pools import claim
from tests.support.waiting import eventually
from tests.support.world import condition, pod_template

INJECT = [{"name": "agent-runtime"}]


async def test_a_pool_that_only_names_the_runtime_runs_commands_beside_its_own(live_world):
    world = live_world
    command = ["sh", "-c", "echo mine > $HOME/own; exec sleep 600"]
    await world.full_pool(1, template=pod_template(command=command), runtimes=INJECT)

    sandbox = await claim(world, env_vars={"KEY": "value"}, required_features=["agent"])

    async def sees_both():
        return (await sandbox.run("echo $KEY $(cat own)")).stdout == "value mine\n"

    await eventually(sees_both)
    assert not condition(await world.pool(), "FieldsIgnored")


@pytest.mark.system
async def test_g11_another_agent_image_replaces_no_member_and_reaches_new_ones(world, both_template_forms):
    async def agent_images():
        pods = [await world.pod(name) for name in await world.warm_names()]
        return {pod["metadata"]["uid"]: pod["spec"]["initContainers"][0]["image"] for pod in pods}

    await world.full_pool(2, runtimes=INJECT)
    before = await agent_images()

    await world.restart("pod-keeper", agent_image="sandfleet-sandbox:next")
    await world.restart("pool-scaler")
    await world.scale(3)
    await world.wait_until_full(3)

    after = await agent_images()
    assert {uid: after.pop(uid, None) for uid in before} == before
    assert list(after.values()) == ["sandfleet-sandbox:next"]


@pytest.mark.system
async def test_a_pool_says_that_the_agent_image_is_not_set_and_fills_once_it_is(world):
    async def says_why():
        return "--agent-image" in (condition(await world.pool()) or {}).get("message", "")

    await world.restart("pod-keeper", agent_image="")
    await world.apply_pool(1, runtimes=INJECT)
    await eventually(says_why)

    await world.restart("pod-keeper", agent_image="sandfleet-sandbox")
    await world.wait_until_full(1)

"""A pool whose new template does not work stays stocked from the last one that did."""

import pytest

from sandfleet.resources.names import REVISION_LABEL, SANDBOXES
from tests.support.waiting import eventually_equal
from tests.support.world import UNPULLABLE, is_ready, pod_template


async def wait_for_stock(world, *revisions):
    async def stock():
        members = await world.warm_sandboxes()
        return [member["metadata"]["labels"][REVISION_LABEL] for member in members if is_ready(member)]

    await eventually_equal(stock, list(revisions))


@pytest.mark.system
async def test_a_stuck_pool_refills_from_its_last_good_revision_with_no_member_or_leader_left(world):
    await world.full_pool(3)
    good = (await world.pool())["status"]["updateRevision"]
    await world.apply_pool(3, template=UNPULLABLE)
    await world.wait_for_reason("RolloutStuck")

    await world.stop("pool-scaler")
    for name in await world.warm_names():
        await world.delete(SANDBOXES, name)
    await world.wait_until_waiting(0)
    cold = await world.claim("cold", createOnNoStock=True)
    await world.start("pool-scaler")

    await wait_for_stock(world, good, good)
    assert cold["sandbox"]["image"] == "example:1"
    for number in range(3):
        assert (await world.claim(f"job-{number}"))["sandbox"]["image"] == "example:1"
    await world.wait_for_reason("RolloutStuck")
    await world.run_until(
        lambda shown: f"refills use revision {good}" in shown and "ErrImagePull" in shown,
        "sandfleet",
        "pools",
        "-n",
        world.namespace,
    )

    await world.full_pool(3, template=pod_template(image="example:2"))

    async def is_the_new_one_kept():
        status = (await world.pool())["status"]
        return status["currentRevision"] == status["updateRevision"]

    await eventually_equal(is_the_new_one_kept, True)


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        ({"template": {"spec": {"containers": []}}}, "InvalidSpec"),
        ({"template": None, "templateRef": {"name": "mistyped"}}, "TemplateNotFound"),
    ],
)
async def test_a_pool_with_no_usable_template_refills_from_its_last_good_revision(world, spec, reason):
    await world.full_pool(1)
    good = (await world.pool())["status"]["updateRevision"]
    await world.apply_pool(1, **spec)
    await world.wait_for_reason(reason)

    await world.claim("job")

    await wait_for_stock(world, good)
    await world.wait_for_reason(reason, saying=f"refills use revision {good}")


async def test_a_stuck_pool_does_not_refill_without_the_confinement_that_it_now_asks_for(world):
    await world.full_pool(2)
    await world.apply_pool(2, template={"spec": UNPULLABLE["spec"] | {"hostUsers": False}})

    stuck = await world.wait_for_reason("RolloutStuck")

    assert "the old stock of 1 stays" in stuck["message"]
    assert "currentTemplate" not in (await world.pool())["status"]

    # Nor while the template that asks for it is invalid.
    await world.full_pool(1, "other")
    misspelt = {"spec": pod_template()["spec"] | {"hostUsers": False}, "metdata": {"labels": {"a": "b"}}}
    await world.apply_pool(1, "other", template=misspelt)
    assert "refills" not in (await world.wait_for_reason("InvalidSpec", "other"))["message"]

"""What a user learns of a container that keeps exiting."""

from tests.support.waiting import eventually
from tests.support.world import code, pod_template

NEVER_READY = {"tcpSocket": {"port": 1}, "periodSeconds": 1}


async def test_a_container_that_keeps_exiting_shows_its_last_output_in_the_pool_and_the_claim(live_world):
    world, last_words = live_world, "no settings were given"
    command = ["sh", "-c", f"seq 5000; echo {last_words} >&2; exit 3"]
    await world.apply_pool(1, template=pod_template(command=command, readinessProbe=NEVER_READY))

    await world.wait_for_reason("MembersFailing", saying=last_words)

    async def pool_shows_them():
        return any(last_words in (pool.problem or "") for pool in await world.client.pools(world.namespace))

    await eventually(pool_shows_them)
    for expected, creates in (("no_stock", False), ("setup_failed", True)):
        reply = await world.claim(expected.replace("_", "-"), wait=False, createOnNoStock=creates)
        assert (code(reply), last_words in reply["error"]["message"]) == (expected, True), reply

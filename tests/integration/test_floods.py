"""G2 and G10 while one owner sends more than the streams can hold."""

import asyncio

import pytest

from sandfleet.bus import Refused
from sandfleet.bus.streams import stream_info
from sandfleet.client import AsyncClient, SandfleetError
from sandfleet.runtime.tasks import for_each
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import code

SMALL = {"stream_megabytes": 1, "max_queued": 8}


async def queue_length(world):
    return (await stream_info(world.bus, "SANDFLEET_CLAIMS")).messages


async def fill(world, subject, body_of):
    """Returns how many were accepted."""
    for number in range(100):
        try:
            await world.bus.publish_acked(subject, body_of(number))
        except Refused:
            return number
    raise AssertionError(f"{subject} has no limit")


@pytest.mark.system
async def test_g10_the_largest_requests_of_one_owner_leave_room_in_the_queue_for_another(world):
    await world.full_pool(1)
    await eventually_equal(lambda: queue_length(world), 0)  # An earlier test's claims may still be ending.
    await world.restart("claimer", **SMALL)
    await world.stop("claimer")
    flooder, results = f"{world.owner}-flood", await world.results()

    def body_of(number):
        return world.claim_body(f"job-{number}", pool="none").ljust(256 << 10)

    assert await fill(world, f"sandfleet.claims.submit.{flooder}", lambda _: b" " * (300 << 10)) == 0
    for way_in in ("claims.submit", "claims.release", "internal.claims"):
        assert await fill(world, f"sandfleet.{way_in}.{flooder}", body_of) == 8
    await world.submit(world.claim_body("modest").ljust(256 << 10))

    await world.start("claimer", **SMALL)
    await eventually_equal(lambda: [result["status"] for result in results], ["claimed"])
    await eventually_equal(lambda: queue_length(world), 0)


async def test_a_full_share_of_the_queue_slows_a_burst_and_refuses_only_what_cannot_get_in(world):
    await world.restart("claimer", **SMALL)
    await world.full_pool(0)
    burst = [world.client.claim("none", namespace=world.namespace) for _ in range(12)]
    assert {error.code for error in await asyncio.gather(*burst, return_exceptions=True)} == {"unknown_pool"}

    results = await world.results()
    for number in range(7):
        await world.submit(world.claim_body(f"job-{number}"))
    await world.wait_until_waiting(7)
    for _ in range(3):  # Copies, as a client sends while it waits, take no place.
        await world.submit(world.claim_body("job-0"))
        await eventually_equal(lambda: queue_length(world), 7)
    await world.submit(world.claim_body("job-7"))

    async with AsyncClient(world.stack.nats_url, owner=f"{world.owner}-other") as other:
        with pytest.raises(SandfleetError, match="no_stock"):
            await other.claim("pool", namespace=world.namespace, wait=False)
    with pytest.raises(
        SandfleetError, match=f"overloaded: {world.owner} has used its share of the claim queue"
    ):
        await world.client.claim("pool", namespace=world.namespace, timeout_seconds=0)
    for number in range(8):
        await world.ask("release", {"claim": f"job-{number}"})
    await eventually_equal(lambda: [result["id"] for result in results].count("job-0"), 4)


@pytest.mark.system
async def test_g2_a_flood_pushes_out_no_record_result_or_event_of_another_owner(world):
    await world.full_pool(2)
    for stream in ("RECORDS", "RESULTS", "EVENTS"):
        await world.bus.jetstream_request(f"$JS.API.STREAM.PURGE.SANDFLEET_{stream}")
    await world.restart("watcher", event_megabytes=1)
    await world.restart("claimer", stream_megabytes=1, owner_share=0.1)
    flooder, answers = f"{world.owner}-flood".ljust(63, "d"), []
    first = {owner: (await world.claim("job", owner))["sandbox"] for owner in (world.owner, flooder)}
    for owner in first:
        await world.ask("release", {"claim": "job"}, owner)
    await world.wait_until_full(2)

    async def claim(number):
        answers.append(await world.claim(f"{number:063}", flooder, pool="none"))

    await for_each(range(3000), claim, at_once=32)

    assert len(await world.stored("SANDFLEET_RESULTS", f"sandfleet.claims.result.{world.owner}.job")) == 1
    its_own = await world.stored("SANDFLEET_RESULTS", f"sandfleet.claims.result.{flooder}.*")
    assert 0 < len(its_own) < len(answers)
    for owner, sandbox in first.items():
        again = (await world.claim("job", owner))["sandbox"]
        assert (again["id"], again["state"]) == (sandbox["id"], "ended")
    assert {code(answer) for answer in answers} == {"unknown_pool", "overloaded"}
    assert "its share of the claim records" in answers[-1]["error"]["message"]
    assert (await world.claim("next"))["status"] == "claimed"
    assert code(await world.ask("release", {"batch": "none"}, flooder)) is None
    assert len(await eventually(lambda: world.events("released", world.owner))) == 1
    assert await eventually(lambda: world.events("claim_failed", flooder))

"""get, list and release."""

import asyncio
import json

import pytest

from sandfleet.kube.resource import PODS
from sandfleet.resources.names import SANDBOXES
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import is_ready


@pytest.mark.system
async def test_get_and_list_see_a_write_at_once_on_any_claimer_without_the_watcher(world):
    await world.full_pool(12)
    await world.start("claimer-2")
    await world.stop("watcher")
    held = set()

    for number in range(12):
        sandbox = (await world.claim(f"job-{number}"))["sandbox"]
        held.add(sandbox["id"])
        assert {found["id"] for found in (await world.ask("list", {}))["sandboxes"]} == held
        assert (await world.ask("get", {"sandbox": sandbox["id"]}))["sandbox"] == sandbox
        assert (await world.ask("get", {"claim": f"job-{number}"}))["sandbox"] == sandbox
    while held:
        await world.ask("release", {"sandbox": held.pop()})
        assert {found["id"] for found in (await world.ask("list", {}))["sandboxes"]} == held


async def test_list_filters_by_owner_and_label_and_pages_in_order(world):
    await world.full_pool(8)
    claims = (world.claim(f"job-{n}", labels={"even": str(n % 2 == 0)}) for n in range(7))
    ids = {result["id"]: result["sandbox"]["id"] for result in await asyncio.gather(*claims)}
    await world.claim("job-0", owner=f"{world.owner}-other")

    pages, request = [], {"limit": 3}
    while request:
        page = await world.ask("list", request)
        pages.append([sandbox["id"] for sandbox in page["sandboxes"]])
        request = "nextPageToken" in page and {"limit": 3, "pageToken": page["nextPageToken"]}

    in_order = sorted(ids.values())
    assert pages == [in_order[:3], in_order[3:6], in_order[6:]]
    assert {s.claim for s in await world.client.list("even notin (True)")} == {"job-1", "job-3", "job-5"}
    assert "limit: " in (await world.ask("list", {"limit": 0}))["error"]["message"]
    assert "selector: " in (await world.ask("list", {"selector": "a==b==c"}))["error"]["message"]


async def test_a_page_of_large_sandboxes_fits_a_default_nats_message(world):
    await world.full_pool(6)
    for number in range(6):
        await world.claim(f"job-{number}", annotations={"big": "x" * 250_000})

    reply = await world.nats.request(f"sandfleet.api.list.{world.owner}", b"{}", 30)

    assert len(reply.data) < 1 << 20
    assert len(await world.client.list()) == 6


async def test_release_by_sandbox_claim_or_selector_is_idempotent(world):
    await world.full_pool(5)
    held = [
        (await world.claim(f"job-{n}", labels={"run": "42" if n in (2, 3) else "7"}))["sandbox"]
        for n in range(5)
    ]
    requests = [
        ({"sandbox": held[0]["id"]}, held[:1]),
        ({"claim": "job-1"}, held[1:2]),
        ({"selector": "run=42"}, held[2:4]),
    ]

    for request, expected in requests:
        assert sorted((await world.ask("release", request))["released"]) == sorted(s["id"] for s in expected)
        assert await world.ask("release", request) == {"released": [], "cancelled": [], "more": False}

    assert await world.locks() == {held[4]["name"]: "job-4"}
    await world.wait_until_gone(PODS, held[0]["name"])
    ended = await world.client.get(held[0]["id"])
    assert (ended.state, ended.reason, ended.token) == ("ended", "released", None)
    assert (await world.claim("job-1", labels={"run": "7"}))["sandbox"]["state"] == "ended"
    for bad in ({}, {"selector": " "}, {"sandbox": "a", "claim": "b"}):
        assert (await world.ask("release", bad))["error"]["code"] == "invalid"


async def test_another_owners_sandbox_is_not_found(world):
    await world.full_pool(1)
    sandbox = (await world.claim("job", labels={"run": "1"}))["sandbox"]
    stranger = f"{world.owner}-stranger"

    for verb in ("get", "release"):
        for request in ({"sandbox": sandbox["id"]}, {"claim": "job"}):
            assert (await world.ask(verb, request, stranger))["error"]["code"] == "not_found"

    assert (await world.ask("release", {"selector": "run=1"}, stranger))["released"] == []
    assert await world.locks() == {sandbox["name"]: "job"}
    assert (await world.claim("job", owner=stranger))["status"] == "claimed"


async def test_releasing_a_waiting_claim_cancels_it_whichever_claimer_holds_it(world):
    await world.start("claimer-2")
    await world.full_pool(0)
    waiting = [asyncio.create_task(world.claim(f"job-{n}")) for n in range(10)]
    await eventually_equal(lambda: _count(world.events("claim_waiting")), 10)
    assert (await world.ask("get", {"claim": "job-0"}))["error"]["code"] == "wrong_state"

    for number in range(10):
        assert (await world.ask("release", {"claim": f"job-{number}"}))["cancelled"] == [f"job-{number}"]

    assert {result["error"]["code"] for result in await asyncio.gather(*waiting)} == {"cancelled"}
    await world.full_pool(1)
    assert (await world.claim("job-0"))["error"]["code"] == "cancelled"
    assert await world.locks() == {}


async def test_a_release_that_overtakes_its_claim_still_cancels_it(world):
    await world.full_pool(0)
    results = await world.results()

    for number in range(20):
        await world.nats.publish(f"sandfleet.api.claim.{world.owner}", world.claim_body(f"job-{number}"))
        await world.nats.publish(f"sandfleet.api.release.{world.owner}", b'{"claim": "job-%d"}' % number)

    await eventually_equal(lambda: [result["error"]["code"] for result in results], ["cancelled"] * 20)


async def test_a_copied_lock_gets_nothing(world):
    await world.full_pool(1)
    genuine = (await world.claim("job"))["sandbox"]
    original = await world.sandbox(genuine["name"])
    metadata = {field: original["metadata"][field] for field in ("labels", "annotations")}
    await world.apply(SANDBOXES, "Sandbox", "forged", metadata=metadata, spec=original["spec"])

    async def forged_is_ready():
        return is_ready(await world.sandbox("forged"))

    await eventually(forged_is_ready)
    await world.restart("claimer")

    assert [sandbox.name for sandbox in await world.client.list()] == [genuine["name"]]
    assert (await world.client.release(claim="job")).released == [genuine["id"]]
    assert await world.sandbox("forged")


async def test_get_says_how_a_claimed_sandbox_is_doing(world):
    await world.full_pool(1)
    sandbox = (await world.claim("job"))["sandbox"]

    async def state():
        found = await world.client.get(sandbox["id"])
        return found.state, found.reason

    await world.set_pod_status(sandbox["name"], conditions=[{"type": "Ready", "status": "False"}])
    await eventually_equal(state, ("unreachable", None))
    await world.set_pod_status(sandbox["name"], conditions=[{"type": "Ready", "status": "True"}])
    await eventually_equal(state, ("running", None))
    assert await world.locks() == {sandbox["name"]: "job"}
    await world.set_pod_status(sandbox["name"], phase="Failed", reason="Evicted", message="low on disk")
    await eventually_equal(state, ("ended", "evicted"))
    await world.client.release(sandbox["id"])
    assert await state() == ("ended", "evicted")


async def _count(items):
    return len(await items)


async def test_a_queued_release_takes_a_sandbox_but_no_selector(world):
    await world.full_pool(2)
    first, second = [(await world.claim(f"job-{n}", labels={"run": "42"}))["sandbox"] for n in range(2)]

    for body in ({"selector": "run=42"}, {"sandbox": first["id"]}):
        await world.bus.publish_acked(f"sandfleet.claims.release.{world.owner}", json.dumps(body).encode())

    [rejected] = await eventually(lambda: world.events("release_rejected", world.owner))
    assert rejected["message"].startswith("selector: unknown field")
    await eventually_equal(world.locks, {second["name"]: "job-1"})

"""Claims through a bare NATS client."""

import asyncio
import json
import time
from datetime import datetime

import jsonschema
import pytest

from sandfleet.cli.codegen.schemas import generate
from sandfleet.resources.names import SANDBOX_SETS, SANDBOXES
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import UNSCHEDULABLE, code, name_of, pod_template


async def stored_result(world, claim_id):
    stored = await world.stored("SANDFLEET_RESULTS", f"sandfleet.claims.result.{world.owner}.{claim_id}")
    return json.loads(stored[0].body) if stored else None


async def test_a_claim_takes_a_warm_sandbox_and_the_pool_refills(world):
    await world.full_pool(2)
    warm = await world.warm_names()

    result = await world.claim(
        "job-17", labels={"run": "42"}, annotations={"note": "a b"}, lifetimeSeconds=500
    )

    jsonschema.validate(result, json.loads(generate()["messages/ClaimResult.json"]))
    sandbox = result["sandbox"]
    assert (result["id"], result["status"], sandbox["state"], sandbox["cluster"]) == (
        "job-17",
        "claimed",
        "running",
        "hub",
    )
    assert sandbox["name"] in warm
    assert sandbox["url"] == f"{world.stack.gateway_url()}/sandboxes/{sandbox['id']}"
    assert (sandbox["labels"], sandbox["annotations"]) == ({"run": "42"}, {"note": "a b"})
    obj = await world.sandbox(sandbox["name"])
    assert "ownerReferences" not in obj["metadata"]
    assert obj["metadata"]["labels"]["run"] == "42"
    assert obj["metadata"]["annotations"]["agents.kruise.io/owner"] == world.owner
    assert (obj["status"]["sandboxIp"], obj["spec"]["shutdownTime"]) == (sandbox["ip"], sandbox["expiresAt"])
    lifetime = datetime.fromisoformat(sandbox["expiresAt"]) - datetime.fromisoformat(sandbox["claimedAt"])
    assert lifetime.total_seconds() in (500, 501)
    metrics = result["metrics"]
    assert (metrics["lockType"], metrics["retries"], metrics["retryCostSeconds"]) == ("update", 0, 0)
    assert metrics["totalSeconds"] > metrics["pickAndLockSeconds"] > 0
    assert await world.metric(
        "claimer", "sandfleet_claim_total_seconds_count", result="claimed", lock_type="update"
    )
    assert await eventually(lambda: stored_result(world, "job-17")) == result
    await world.wait_until_full(2)


async def test_a_submitted_claim_gets_its_result_again_for_each_repeat(world):
    await world.full_pool(2)
    results = await world.results()
    for _ in range(3):
        await world.submit(world.claim_body("job"))

    await eventually(lambda: len(results) == 3)

    assert results[0] == results[1] == results[2] == await world.claim("job", wait=True, timeoutSeconds=60.0)
    assert list((await world.locks()).values()) == ["job"]
    assert [event["claim"] for event in await eventually(lambda: world.events("claimed"))] == ["job"]


async def test_another_body_under_the_same_id_conflicts_and_the_stored_result_stands(world):
    await world.full_pool(2)
    first = await world.claim("job")
    await eventually(lambda: stored_result(world, "job"))
    results = await world.results()

    assert code(await world.claim("job", labels={"a": "b"})) == "conflict"
    await world.submit(world.claim_body("job", lifetimeSeconds=5))
    await world.submit(world.claim_body("job", lifetime=5))

    await eventually_equal(lambda: sorted(map(code, results)), ["conflict", "invalid"])
    assert await stored_result(world, "job") == first
    assert (await world.claim("job", owner="somebody-else"))["sandbox"]["id"] != first["sandbox"]["id"]


async def test_waiting_claims_are_served_in_order_and_owners_in_turn(world):
    await world.full_pool(0)
    claims = {}
    for owner, claim_id in [("a", "a1"), ("a", "a2"), ("a", "a3"), ("b", "b1"), ("b", "b2")]:
        claims[claim_id] = asyncio.create_task(world.claim(claim_id, owner=f"{world.owner}-{owner}"))
        await world.wait_until_waiting(len(claims))

    await world.scale(1)

    results = {claim_id: await claim for claim_id, claim in claims.items()}
    versions = {}
    for claim_id, result in results.items():
        versions[claim_id] = int(
            (await world.sandbox(result["sandbox"]["name"]))["metadata"]["resourceVersion"]
        )
    assert sorted(versions, key=versions.get) == ["a1", "b1", "a2", "b2", "a3"]
    assert all(r["metrics"]["totalSeconds"] >= r["metrics"]["waitSeconds"] > 0 for r in results.values())


async def test_an_empty_pool_is_no_stock_and_the_id_can_be_tried_afresh(world):
    await world.full_pool(0)

    at_once = await world.claim("job", wait=False)
    at_the_deadline = await world.claim("job", timeoutSeconds=0.3)

    assert at_once["error"] == {"code": "no_stock", "message": "pool pool is empty", "retryable": True}
    assert code(at_the_deadline) == "no_stock"
    assert at_the_deadline["metrics"]["totalSeconds"] >= 0.3
    await world.full_pool(1)
    assert (await world.claim("job", timeoutSeconds=0.3))["status"] == "claimed"


@pytest.mark.system
async def test_the_shortest_timeout_still_gets_one_attempt(world):
    await world.full_pool(40)
    results = await asyncio.gather(*(world.claim(f"job-{n}", timeoutSeconds=n % 2 / 1000) for n in range(40)))
    assert {result["status"] for result in results} == {"claimed"}


@pytest.mark.system
async def test_a_burst_that_does_not_wait_gets_exactly_the_stock(world):
    await world.full_pool(40)
    await world.stop("pool-scaler")

    results = await asyncio.gather(*(world.claim(f"job-{n}", wait=False) for n in range(50)))

    assert sorted(code(result) or "claimed" for result in results) == ["claimed"] * 40 + ["no_stock"] * 10


async def test_an_unknown_pool_fails_at_once_and_so_do_the_waiters_of_a_deleted_one(world):
    await world.full_pool(0, "python")
    waiting = asyncio.create_task(world.claim("waiting", pool="python"))
    await world.wait_until_waiting(1, "python")

    error = (await world.claim("typo", pool="pyhton"))["error"]
    await world.delete(SANDBOX_SETS, "python")

    assert (error["code"], error["retryable"]) == ("unknown_pool", False)
    assert "did you mean python?" in error["message"]
    assert code(await waiting) == "unknown_pool"


async def test_two_pools_of_one_name_in_two_namespaces_stay_apart(world):
    other = await world.new_namespace()
    await world.full_pool(0)
    await world.full_pool(2, namespace=other)

    assert code(await world.claim("here", wait=False)) == "no_stock"
    assert (await world.claim("there", namespace=other))["sandbox"]["namespace"] == other
    await world.delete(SANDBOX_SETS, "pool")
    assert (await world.claim("again", namespace=other))["sandbox"]["namespace"] == other
    await world.wait_until_full(2, namespace=other)


async def test_create_on_no_stock_starts_a_sandbox_outside_the_pool(world):
    await world.full_pool(0)

    result = await world.claim("job", createOnNoStock=True, lifetimeSeconds=900)

    assert (result["sandbox"]["state"], result["metrics"]["lockType"]) == ("running", "create")
    assert result["metrics"]["waitReadySeconds"] > 0
    assert datetime.fromisoformat(result["sandbox"]["expiresAt"]).timestamp() > time.time() + 800
    assert [name_of(obj) for obj in await world.objects(SANDBOXES)] == [result["sandbox"]["name"]]


@pytest.mark.parametrize(
    ("template", "timeout", "expected", "cause"),
    [
        (UNSCHEDULABLE, 5, "timeout", "not ready in time"),
        (pod_template(name="BAD"), 60, "setup_failed", "BAD"),
    ],
)
async def test_a_cold_sandbox_that_does_not_start_is_removed(world, template, timeout, expected, cause):
    await world.full_pool(0, template=template)

    error = (await world.claim("job", createOnNoStock=True, timeoutSeconds=timeout))["error"]

    assert error["code"] == expected
    assert cause in error["message"]
    assert await world.objects(SANDBOXES) == []


async def test_a_sandbox_ends_with_its_lifetime(world):
    await world.full_pool(1)
    sandbox = (await world.claim("job", lifetimeSeconds=1))["sandbox"]

    await world.wait_until_gone(SANDBOXES, sandbox["name"])

    async def ending():
        found = (await world.ask("get", {"sandbox": sandbox["id"]})).get("sandbox", {})
        return found.get("state"), found.get("reason"), found.get("endedAt"), found.get("token")

    await eventually_equal(ending, ("ended", "expired", sandbox["expiresAt"], None))
    assert (await world.claim("job", lifetimeSeconds=1))["sandbox"]["state"] == "ended"
    assert await world.locks() == {}


async def test_bad_requests_name_their_field_and_spend_no_sandbox(world):
    await world.full_pool(1)
    warm = await world.warm_names()
    cases = {
        b"{not json": "body: not JSON",
        b"\xff\xfe": "body: not JSON",
        b"[]": "body: must be a JSON object",
        b'{"pool": "pool"}': "id: required",
        world.claim_body("a", timeoutSecs=5): "timeoutSecs: unknown field, did you mean timeoutSeconds?",
        world.claim_body("a", wait="yes"): "wait: must be a valid boolean",
        world.claim_body("a.>"): "id: 'a.>' must be",
        world.claim_body("a", labels={"ok": "not ok"}): "labels: value 'not ok'",
        world.claim_body("a", labels={"sandfleet.io/owner": "x"}): "labels: key 'sandfleet.io/owner'",
        world.claim_body("a", annotations={"big": "x" * 300_000}): "over the limit of 256 KiB",
    }
    for body, expected in cases.items():
        result = await world.ask("claim", body)
        assert (result["status"], code(result), result["error"]["retryable"]) == ("failed", "invalid", False)
        assert expected in result["error"]["message"]
    assert "owner: " in (await world.claim("a", owner="two.tokens"))["error"]["message"]
    assert await world.warm_names() == warm


async def test_what_kubernetes_refuses_is_invalid_and_spends_no_sandbox(world):
    await world.full_pool(1, template=pod_template() | {"metadata": {"annotations": {"a": "x" * 200_000}}})
    warm = await world.warm_names()

    error = (await world.claim("big", annotations={"b": "y" * 100_000}))["error"]

    assert error["code"] == "invalid"
    assert "metadata.annotations" in error["message"]
    assert {(await world.claim("small"))["sandbox"]["name"]} == warm


@pytest.mark.system
async def test_past_the_limits_the_answer_is_overloaded(world):
    await world.restart("claimer", max_waiting=6, owner_share=0.5)
    await world.full_pool(0)
    await world.full_pool(1, "stocked")
    second, third, fourth = (f"{world.owner}-{number}" for number in (2, 3, 4))
    for number in range(3):
        await world.submit(world.claim_body(f"job-{number}"))
    await world.wait_until_waiting(3)

    over_its_share = (await world.claim("one-more"))["error"]
    for number in range(2):
        await world.submit(world.claim_body(f"job-{number}"), second)
    await world.wait_until_waiting(5)
    assert code(await world.claim("one-more", owner=second)) == "overloaded"
    await world.submit(world.claim_body("job"), third)
    await world.wait_until_waiting(6)

    assert (over_its_share["code"], over_its_share["retryable"]) == ("overloaded", True)
    assert code(await world.claim("job", owner=fourth)) == "overloaded"
    assert (await world.claim("needs-no-wait", pool="stocked"))["status"] == "claimed"


async def test_a_reply_cannot_be_aimed_at_another_owners_results(world):
    await world.full_pool(0)
    victim = f"sandfleet.claims.result.{world.owner}-victim.job"
    body = world.claim_body("aimed", wait=False)
    await world.nats.publish(f"sandfleet.api.claim.{world.owner}", body, reply=victim)
    await world.nats.jetstream().publish(
        f"sandfleet.claims.submit.{world.owner}", body, headers={"Sandfleet-Reply-To": victim}
    )

    assert code(await eventually(lambda: stored_result(world, "aimed"))) == "no_stock"
    assert await world.stored("SANDFLEET_RESULTS", victim) == []

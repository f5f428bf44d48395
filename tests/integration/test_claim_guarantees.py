"""G1 to G4 and G10, under faults."""

import asyncio
import json
import random
import signal
import time
from collections import defaultdict
from urllib.parse import urlsplit

import pytest

from sandfleet.bus.streams import last_message, stream_info
from sandfleet.claimer.model.state_machine import LAST_CHANCE_SECONDS
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.names import CLAIM_LABEL, LOCK_ANNOTATION, OWNER_LABEL, SANDBOX_SETS, SANDBOXES
from sandfleet.resources.sandboxes.sandbox import sandbox_id
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import pod_template


async def queue_length(world):
    return (await stream_info(world.bus, "SANDFLEET_CLAIMS")).messages


async def _record(world, claim_id):
    prefix = (await stream_info(world.bus, "SANDFLEET_RECORDS")).subjects[0].removesuffix(">")
    [stored] = await world.stored("SANDFLEET_RECORDS", f"{prefix}claim.{world.owner}.{claim_id}")
    return stored


@pytest.mark.system
async def test_g1_g2_500_claims_sent_three_times_with_one_claimer_killed_and_one_frozen(world):
    await world.full_pool(560)
    await world.stop("pool-scaler")
    proxies = [await world.start_behind_proxy(name) for name in ("claimer", "claimer-2")]
    results = await world.results()
    sends = [f"job-{number}" for number in range(500)] * 3
    random.Random(1).shuffle(sends)

    async def send(claim_ids):
        for claim_id in claim_ids:
            await world.submit(world.claim_body(claim_id, timeoutSeconds=300))

    await send(sends[:300])
    await eventually(lambda: len(results) >= 300)
    # From here each claimer's locks land in Kubernetes, but it does not hear so and cannot reply.
    for proxy in proxies:
        proxy.replies_flow.clear()
    await send(sends[300:900])

    async def locked_but_unanswered():
        locks = await world.locks()
        return len(set(locks.values()) - {result["id"] for result in results}) >= 2 and all(
            p.held for p in proxies
        )

    await eventually(locked_but_unanswered)
    world.signal("claimer-2", signal.SIGSTOP)
    await world.kill("claimer")
    for proxy in proxies:
        proxy.replies_flow.set()
    await send(sends[900:])
    await world.start("claimer")
    await eventually_equal(lambda: len({result["id"] for result in results}), 500, 120)
    await eventually_equal(lambda: queue_length(world), 0)
    answered_while_frozen = len(results)
    world.signal("claimer-2", signal.SIGCONT)
    await eventually(lambda: len(results) > answered_while_frozen)
    await eventually_equal(lambda: world.metric("claimer-2", "sandfleet_queued"), 0)

    sandboxes_of, claims_of = defaultdict(set), defaultdict(set)
    for result in results:
        assert result["status"] == "claimed", result
        sandboxes_of[result["id"]].add((result["sandbox"]["name"], result["sandbox"]["token"]))
        claims_of[result["sandbox"]["name"]].add(result["id"])
    assert len(results) >= 1500
    assert {len(claims) for claims in claims_of.values()} == {1}, "G1"
    assert {len(sandboxes) for sandboxes in sandboxes_of.values()} == {1}, "G2"
    assert await world.locks() == {name: min(claims) for name, claims in claims_of.items()}
    assert len(await world.warm_sandboxes()) == 60


async def test_g1_claimers_that_reach_for_the_same_sandboxes_never_share_one(world):
    await world.start("claimer-2")
    await world.full_pool(2)

    results = await asyncio.gather(*(world.claim(f"job-{number}") for number in range(60)))

    assert await world.locks() == {result["sandbox"]["name"]: result["id"] for result in results}
    assert len(await world.locks()) == 60
    assert any(result["metrics"]["retries"] and result["metrics"]["retryCostSeconds"] for result in results)


async def test_g2_a_lock_whose_reply_is_lost_is_not_taken_twice(world):
    await world.full_pool(3)
    proxy = await world.start_behind_proxy("claimer")
    await world.stop("watcher")  # Or it would tell the claimer of its own write.
    proxy.replies_flow.clear()
    claim = asyncio.create_task(world.claim("job"))
    locks = await eventually(world.locks)

    proxy.drop_connections()
    proxy.replies_flow.set()

    assert {(await claim)["sandbox"]["name"]: "job"} == locks == await world.locks()


@pytest.mark.system
async def test_g2_a_lock_that_lands_after_its_claim_was_cancelled_and_its_claimer_died_is_removed(world):
    await world.full_pool(1)
    [warm] = await world.warm_names()
    proxy = await world.start_behind_proxy("claimer")
    proxy.requests_flow.clear()
    results = await world.results()
    await world.submit(world.claim_body("job"))
    await world.wait_for_step("job", "locking")  # What the proxy holds may be some other request.
    await eventually(lambda: proxy.held)
    world.signal("claimer", signal.SIGSTOP)
    assert (await _cancel_in_the_record(world, "job"))["intent"]["name"] == warm
    await world.kill("claimer")
    await world.start("claimer-2")
    await eventually_equal(lambda: [result["error"]["code"] for result in results], ["cancelled"])

    proxy.requests_flow.set()

    assert [event["claim"] for event in await eventually(lambda: world.events("lock_removed"))] == ["job"]
    assert await world.sandbox(warm) is None


async def _cancel_in_the_record(world, claim_id):
    """What a release does. A second claimer to do it would finish the claim first."""
    stored = await _record(world, claim_id)
    record, error = json.loads(stored.body), {"code": "cancelled", "message": "", "retryable": False}
    await world.bus.publish_acked(
        stored.subject,
        json.dumps(
            {"digest": record["digest"], "error": error, "abandoned": [record["intent"]["lock"]]}
        ).encode(),
    )
    return record


@pytest.mark.system
async def test_g2_a_claimer_that_sleeps_through_the_loss_of_nats_gives_up_its_own_lock(world):
    await world.full_pool(1, "slow")
    proxy = await world.start_behind_proxy("claimer")
    proxy.requests_flow.clear()
    body = world.claim_body("job", pool="slow")
    await world.submit(body)
    await world.wait_for_step("job", "locking")  # What the proxy holds may be some other request.
    await eventually(lambda: proxy.held)
    world.signal("claimer", signal.SIGSTOP)
    [first] = await world.warm_names("slow")
    await world.wipe_nats()
    # Only a newer revision is preferred to the sandbox that the frozen claimer has picked.
    await world.stop("pool-scaler")
    metadata = (await world.sandbox(first))["metadata"]
    labels = metadata["labels"] | {"agents.kruise.io/template-hash": "newer"}
    spec = {"template": pod_template()}
    await world.apply(
        SANDBOXES,
        "Sandbox",
        "second",
        spec=spec,
        metadata={"labels": labels, "ownerReferences": metadata["ownerReferences"]},
    )
    await world.kube.patch(
        SANDBOX_SETS, world.namespace, "slow", {"status": {"updateRevision": "newer"}}, subresource="status"
    )
    await world.run("kubectl", "-n", world.namespace, "wait", "sbx/second", "--for=condition=Ready")
    await world.start("claimer-2")
    assert (await world.ask("claim", body))["sandbox"]["name"] == "second"
    results = await world.results()

    proxy.requests_flow.set()
    world.signal("claimer", signal.SIGCONT)

    await world.wait_until_gone(SANDBOXES, first)
    assert await world.locks() == {"second": "job"}
    await eventually_equal(lambda: {result["sandbox"]["name"] for result in results}, {"second"})


@pytest.mark.system
async def test_g3_requests_wait_in_the_queue_while_no_claimer_runs(world):
    await world.full_pool(2)
    await world.stop("claimer")
    results = await world.results()
    await world.submit(world.claim_body("patient"))
    await world.submit(world.claim_body("hasty", timeoutSeconds=0))
    await world.submit(world.claim_body("mistyped", pol="x"))
    await world.submit(b"not json")
    await eventually(lambda: _is_older_than(world, LAST_CHANCE_SECONDS))

    await world.start("claimer")

    outcomes = {"patient": None, "hasty": "timeout", "mistyped": "invalid"}
    await eventually_equal(lambda: {r["id"]: r.get("error", {}).get("code") for r in results}, outcomes)
    await eventually_equal(lambda: queue_length(world), 0)

    async def unreadable():
        rejected = await world.events("claim_rejected", world.owner)
        return [event["message"][:14] for event in rejected if "claim" not in event]

    await eventually_equal(unreadable, ["body: not JSON"])
    assert list((await world.locks()).values()) == ["patient"]


async def _is_older_than(world, seconds):
    newest = await last_message(world.bus, "SANDFLEET_CLAIMS", f"sandfleet.claims.submit.{world.owner}")
    return time.time() - newest.time > seconds


async def test_g3_a_waiting_caller_is_answered_by_the_claimer_that_replaces_a_killed_one(world):
    await world.full_pool(0)
    claim = asyncio.create_task(world.claim("job"))
    await world.wait_until_waiting(1)

    await world.kill("claimer")
    await world.start("claimer")
    await world.scale(1)

    assert (await claim)["status"] == "claimed"


async def test_g3_the_client_sends_again_what_nats_has_lost(world):
    await world.full_pool(1)
    await eventually_equal(lambda: queue_length(world), 0)  # An earlier test's claims may still be ending.
    await world.stop("claimer")
    claim = asyncio.create_task(world.client.claim("pool", namespace=world.namespace))
    await eventually_equal(lambda: queue_length(world), 1)

    await world.wipe_nats()
    await world.start("claimer")

    sandbox = await claim
    assert await world.locks() == {sandbox.name: sandbox.claim}


async def test_g4_scale_down_racing_claims_deletes_no_sandbox_that_was_handed_out(world):
    await world.full_pool(60)
    proxy = await world.start_behind_proxy("pool-scaler", lease_seconds=60)
    await world.scale(59)
    await world.wait_until_full(59)
    # The scaler picks its victims, and its deletes are on their way while the claims take them.
    proxy.requests_flow.clear()
    await world.scale(0)
    await eventually(lambda: proxy.held >= 10)
    early = await asyncio.gather(*(world.claim(f"early-{n}", wait=False) for n in range(50)))
    proxy.requests_flow.set()
    late = await asyncio.gather(*(world.claim(f"late-{n}", wait=False) for n in range(20)))

    await world.wait_until_full(0)
    await world.delete(SANDBOX_SETS, "pool", propagationPolicy="Foreground")
    await world.wait_until_gone(SANDBOX_SETS, "pool")

    handed_out = {r["sandbox"]["name"]: r["id"] for r in early + late if r["status"] == "claimed"}
    assert len(handed_out) >= 50
    assert await world.locks() == handed_out
    assert {sandbox.state for sandbox in await world.client.list()} == {"running"}


@pytest.mark.system
async def test_g10_2000_waiting_claims_of_one_owner_hold_up_no_other(world):
    await world.full_pool(0)
    await world.full_pool(1, "stocked")
    busy = f"{world.owner}-busy"
    busy_results = await world.results(busy)
    for start in range(0, 2000, 100):
        bodies = (world.claim_body(f"job-{n}", timeoutSeconds=600) for n in range(start, start + 100))
        await asyncio.gather(*(world.submit(body, busy) for body in bodies))
    await world.wait_until_waiting(2000)

    assert (await world.claim("elsewhere", pool="stocked"))["status"] == "claimed"
    same_pool = asyncio.create_task(world.claim("same-pool"))
    await world.wait_until_waiting(2001)
    await world.scale(1)
    sandbox = await world.sandbox((await same_pool)["sandbox"]["name"])

    await world.delete(SANDBOX_SETS, "pool")
    await eventually_equal(lambda: len({result["id"] for result in busy_results}), 2000)
    busy_locks = await world.objects(SANDBOXES, f"sandfleet.io/owner={busy}")
    version = int(sandbox["metadata"]["resourceVersion"])
    served_first = [obj for obj in busy_locks if int(obj["metadata"]["resourceVersion"]) < version]
    assert [obj["metadata"]["labels"]["sandfleet.io/claim"] for obj in served_first] == ["job-0"]


async def test_g2_g4_a_sandbox_stays_handed_out_when_nats_loses_its_latest_writes(world):
    await world.full_pool(0)
    claim = asyncio.create_task(world.claim("job"))
    await eventually(lambda: world.events("claim_waiting"))
    waiting = await _record(world, "job")
    await world.scale(1)
    sandbox = (await claim)["sandbox"]
    await world.wait_until_full(1)
    await world.stop("claimer")
    await world.bus.publish_acked(waiting.subject, waiting.body)

    await world.start("claimer")

    await eventually(lambda: world.metric("claimer", "sandfleet_reconciles_total"))
    assert (await world.claim("job"))["sandbox"] == sandbox
    assert await world.locks() == {sandbox["name"]: "job"}


async def test_g3_a_waiting_claim_can_be_cancelled_after_nats_has_lost_its_record(world):
    await world.full_pool(0)
    await world.submit(world.claim_body("job"))
    await world.wait_until_waiting(1)

    await world.wipe_nats()
    await world.wait_until_healthy()

    async def state():
        return (await world.ask("get", {"claim": "job"}))["error"]["code"]

    await eventually_equal(state, "wrong_state")
    assert (await world.client.release(claim="job")).cancelled == ["job"]
    await world.wait_until_waiting(0)


@pytest.mark.system
async def test_g3_a_claim_that_is_redelivered_to_a_full_claimer_is_not_failed_for_that(world):
    await world.full_pool(0)
    claims = [asyncio.create_task(world.claim(f"job-{number}")) for number in range(2)]
    await world.wait_until_waiting(2)

    await world.restart("claimer", max_waiting=1)
    await world.wait_until_waiting(1)
    await world.scale(1)

    assert [result["status"] for result in await asyncio.gather(*claims)] == ["claimed"] * 2


async def test_g10_subjects_and_headers_that_are_not_text_stop_no_claimer(world):
    await world.full_pool(1)
    url, body = urlsplit(world.stack.nats_url), world.claim_body("odd", pool="none")
    hello = {"user": url.username, "pass": url.password, "headers": True, "verbose": False}
    lines = [b"CONNECT " + json.dumps(hello).encode()]
    for owner in (b"j\xf6rg", b"a\x0bb", b"a\x0cb"):
        lines += [b"PUB sandfleet.claims.submit.%s %d" % (owner, len(body)), body]
        lines += [b"PUB sandfleet.api.list.a _INBOX.%s 0" % owner, b""]
    headers = {"not-text": b"NATS/1.0 \xff\xff\xff \xff\r\n\r\n", "cut-short": b"NATS"}
    for claim_id, header in headers.items():
        body = world.claim_body(claim_id, pool="none")
        subject = f"sandfleet.claims.submit.{world.owner}".encode()
        lines += [b"HPUB %s %d %d" % (subject, len(header), len(header + body)), header + body]
    results = await world.results()
    reader, writer = await asyncio.open_connection(url.hostname, url.port)
    writer.write(b"\r\n".join([*lines, b"PING", b""]))
    await reader.readuntil(b"PONG")
    writer.close()

    assert (await world.claim("job"))["status"] == "claimed"
    await eventually_equal(lambda: queue_length(world), 0)
    await eventually_equal(lambda: {result["id"] for result in results}, {*headers, "job"})


async def test_g2_a_sandbox_that_is_released_before_its_claim_has_an_outcome_is_not_replaced(world):
    await world.full_pool(3)
    sandbox = (await world.claim("job", labels={"run": "42"}))["sandbox"]
    # As a claimer leaves it that dies between the lock and the outcome.
    stored = await _record(world, "job")
    pending = {field: value for field, value in json.loads(stored.body).items() if field != "sandbox"}
    await world.bus.publish_acked(
        stored.subject, json.dumps(pending | {"deadline": time.time() + 60}).encode()
    )

    assert (await world.client.release(selector="run=42")).cancelled == ["job"]

    assert (await world.claim("job", labels={"run": "42"}))["error"]["code"] == "cancelled"
    await world.wait_until_gone(SANDBOXES, sandbox["name"])
    assert await world.locks() == {}


async def test_a_claimer_that_has_missed_the_news_of_a_claim_still_finds_and_releases_its_sandbox(world):
    await world.full_pool(0)
    await world.stop("watcher")
    keys = Keyring(world.stack.service_env("claimer")["SANDFLEET_SIGNING_KEYS"])

    async def claimed_elsewhere(name):
        made = await world.apply(SANDBOXES, "Sandbox", name, spec={"template": pod_template()})
        its_id = sandbox_id("hub", made["metadata"]["uid"])
        metadata = {
            "labels": {OWNER_LABEL: world.owner, CLAIM_LABEL: name, "run": name},
            "annotations": {LOCK_ANNOTATION: keys.lock(its_id, world.owner, name, "digest")},
        }
        await world.kube.patch(SANDBOXES, world.namespace, name, {"metadata": metadata})
        return its_id

    asked_for = await claimed_elsewhere("asked-for")
    assert (await world.ask("get", {"sandbox": asked_for}))["sandbox"]["id"] == asked_for
    by_id = await claimed_elsewhere("by-id")
    assert (await world.ask("release", {"sandbox": by_id}))["released"] == [by_id]
    by_label = await claimed_elsewhere("by-label")
    assert (await world.ask("release", {"selector": "run=by-label"}))["released"] == [by_label]
    assert (await world.ask("release", {"sandbox": "a" * 20}))["error"]["code"] == "not_found"


@pytest.mark.system
async def test_an_id_is_not_called_unknown_while_kubernetes_does_not_answer(world):
    proxy = await world.start_behind_proxy("claimer")
    await eventually(lambda: world.is_ready("claimer"))
    proxy.requests_flow.clear()

    error = (await world.ask("release", {"sandbox": "a" * 20}))["error"]

    proxy.requests_flow.set()
    assert (error["code"], error["retryable"]) == ("unavailable", True)

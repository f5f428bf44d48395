"""SandboxOwners, the default policy, and the administrator."""

import asyncio
import json
import secrets
from collections import Counter

import pytest

from sandfleet.client import SandfleetError
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import code, pod_template


async def test_an_owner_is_kept_to_its_namespaces_and_learns_nothing_of_others(world):
    other = await world.new_namespace()
    await world.full_pool(1)
    await world.full_pool(1, namespace=other)
    await world.apply_owner(namespaces=[f"*{world.namespace[1:]}"])

    existing, missing = [await world.claim("job", namespace=other, pool=pool) for pool in ("pool", "none")]

    assert existing["error"] == missing["error"]
    assert (code(existing), existing["error"]["retryable"]) == ("forbidden", False)
    assert [pool.namespace for pool in await world.client.pools()] == [world.namespace]
    assert (await world.claim("job"))["status"] == "claimed"
    assert (await world.claim("job", owner=f"{world.owner}-open", namespace=other))["status"] == "claimed"


async def test_max_sandboxes_counts_paused_ones_and_frees_a_place_when_one_ends(world):
    await world.full_pool(4)
    await world.apply_owner(maxSandboxes=2)
    first, second = [(await world.claim(name))["sandbox"] for name in ("first", "second")]
    await world.client.pause(first["id"], accept_data_loss=True)

    refused = await world.claim("third")

    assert (code(refused), refused["error"]["retryable"]) == ("quota_exceeded", True)
    assert (await world.claim("second"))["sandbox"]["id"] == second["id"]
    await world.client.release(first["id"])
    assert (await world.claim("third"))["status"] == "claimed"
    await world.set_pod_status(second["name"], phase="Succeeded")
    await world.wait_for_state(second["id"], "ended", "exited")
    assert [code(await world.claim(name)) for name in ("fourth", "fifth")] == [None, "quota_exceeded"]


@pytest.mark.system
async def test_max_sandboxes_is_exact_when_two_claimers_lock_at_once(world):
    await world.full_pool(60)
    await world.apply_owner(maxSandboxes=7)
    proxies = [await world.start_behind_proxy(name) for name in ("claimer", "claimer-2")]
    results = await world.results()
    for proxy in proxies:  # No lock lands, so no cache can tell of one.
        proxy.requests_flow.clear()

    await asyncio.gather(*(world.submit(world.claim_body(f"job-{number}")) for number in range(50)))
    await eventually_equal(lambda: len(results), 43)
    for proxy in proxies:
        proxy.requests_flow.set()

    await eventually_equal(lambda: Counter(map(code, results)), {None: 7, "quota_exceeded": 43})
    assert len(await world.locks()) == 7


async def test_a_lock_that_kubernetes_refuses_uses_no_quota(world):
    await world.full_pool(1, template=pod_template() | {"metadata": {"annotations": {"a": "x" * 200_000}}})
    await world.apply_owner(maxSandboxes=1)

    assert code(await world.claim("big", annotations={"b": "y" * 100_000})) == "invalid"
    assert (await world.claim("small"))["status"] == "claimed"


async def test_max_lifetime_bounds_claims_extensions_and_pauses(world):
    await world.full_pool(3)
    await world.apply_owner(maxLifetimeSeconds=600)
    claim = {"pool": "pool", "namespace": world.namespace}

    assert code(await world.claim("long", lifetimeSeconds=601)) == "forbidden"
    by_default = await world.client.claim(**claim)
    pausing = await world.client.claim(
        **claim, lifetime_seconds=100, pause_on_expiry=True, accept_data_loss=True
    )
    short = await world.client.claim(**claim, lifetime_seconds=100)
    await short.extend(500)

    for sandbox in (by_default, pausing):
        assert (sandbox.expires_at - sandbox.claimed_at).total_seconds() == 600
    assert 500 <= (short.expires_at - short.claimed_at).total_seconds() <= 600
    for too_long in (short.extend(601), pausing.extend(601), short.resume(lifetime_seconds=601)):
        with pytest.raises(SandfleetError, match=r"forbidden: .* for 600 s from its claim"):
            await too_long


@pytest.mark.system
async def test_the_default_policy_is_a_setting_which_an_owners_fields_override(world):
    await world.full_pool(3)
    await world.restart(
        "claimer", default_namespaces="-", default_max_sandboxes=1, default_max_lifetime_seconds=50
    )
    assert "its namespaces: none" in (await world.claim("job"))["error"]["message"]

    await world.apply_owner(maxLifetimeSeconds=70)

    sandbox = await world.client.claim("pool", namespace=world.namespace)
    assert (sandbox.expires_at - sandbox.claimed_at).total_seconds() == 70
    assert code(await world.claim("job")) == "quota_exceeded"


async def test_an_administrator_lists_across_owners_and_forces_a_release(world):
    await world.full_pool(3)
    other, run = f"{world.owner}-other", {"run": secrets.token_hex(4)}
    mine, theirs = [
        (await world.claim("job", owner, labels=run))["sandbox"] for owner in (world.owner, other)
    ]

    listed = await world.client.admin.list(f"run={run['run']}")
    table = await world.run("sandfleet", "admin", "list", "--owner", other)
    released = await world.run("sandfleet", "admin", "release", theirs["id"])

    assert {(s.owner, s.id, s.token) for s in listed} == {
        (world.owner, mine["id"], None),
        (other, theirs["id"], None),
    }
    assert [line.split()[:3] for line in table.splitlines()] == [
        ["OWNER", "NAME", "ID"],
        [other, theirs["name"], theirs["id"]],
    ]
    assert released == f"released {theirs['id']}\n"
    ended = (await world.ask("get", {"sandbox": theirs["id"]}, other))["sandbox"]
    assert (ended["reason"], ended["message"]) == ("released", "released by an administrator")
    [event] = await eventually(lambda: world.events("released", other))
    assert "by an administrator" in event["message"]
    ownerless = await world.nats.request("sandfleet.admin.release", b'{"selector": "run"}', 30)
    assert code(json.loads(ownerless.data)) == "invalid"
    assert (await world.client.admin.release(owner=world.owner, claim="job")).released == [mine["id"]]


async def test_gauges_count_held_and_waiting_by_owner_and_pool(world):
    await world.full_pool(2)
    await world.full_pool(0, "empty")
    for number in range(2):
        await world.claim(f"job-{number}")
    await world.submit(world.claim_body("waits", pool="empty"))
    await world.wait_until_waiting(1, "empty")

    async def gauges():
        whose = {"owner": world.owner, "namespace": world.namespace}
        return (
            await world.metric("claimer", "sandfleet_sandboxes_held", pool="pool", **whose),
            await world.metric("claimer", "sandfleet_claims_waiting", pool="empty", **whose),
        )

    assert await gauges() == (2, 1)
    for claim_id in ("job-0", "waits"):
        await world.client.release(claim=claim_id)
    await eventually_equal(gauges, (1, None))


@pytest.mark.system
async def test_a_burst_over_the_quota_creates_no_more_sandboxes_than_it_may_hold(world):
    await world.full_pool(0)
    await world.apply_pool(0, "broken", template={"spec": {}})
    await world.apply_owner(maxSandboxes=2)
    assert code(await world.claim("frees-its-place", pool="broken", createOnNoStock=True)) == "setup_failed"
    before = await world.api_writes_in_detail()

    results = await asyncio.gather(*(world.claim(f"job-{n}", createOnNoStock=True) for n in range(20)))

    assert Counter(map(code, results)) == {None: 2, "quota_exceeded": 18}
    assert (await world.api_writes_in_detail() - before)["POST", "agents.kruise.io", "sandboxes"] == 2

"""Tenants, each in a NATS account of its own."""

import asyncio
import json
import os
import signal

import nats
import pytest

from sandfleet.bus import Bus, Denied
from sandfleet.bus.streams import stream_info
from sandfleet.client import AsyncClient, SandfleetError
from tests.support.waiting import eventually, eventually_equal, until_nats_has_read


async def add_tenant(world, owner, *options):
    return json.loads(await world.run("sandfleet", "owners", "add", owner, "-o", "json", *options))["natsUrl"]


async def failure(work):
    with pytest.raises(SandfleetError) as caught:
        await work
    return caught.value


def without_permissions(world):
    """What then confines a tenant is its account alone."""
    path = world.stack.directory / "config" / "tenants.conf"
    accounts = json.loads("{" + ",".join(path.read_text().splitlines()) + "}")
    for account in accounts.values():
        del account["users"][0]["permissions"]
    path.write_text(json.dumps(accounts))
    os.kill(world.stack.pid("nats"), signal.SIGHUP)


async def test_a_tenant_uses_the_client_and_tail_for_itself_alone(world):
    await world.full_pool(3)
    alice, bob = world.owner, f"{world.owner}-b"
    await world.claim("bobs", owner=bob)
    url = await add_tenant(world, alice, "--namespaces", world.namespace, "--max-sandboxes", "2")
    as_alice = ("--nats-url", url)

    async with AsyncClient(url, owner=alice) as client:
        first = await client.claim("pool", namespace=world.namespace, id="first")
        tail = await world.spawn("sandfleet", "tail", "--since", "1h", "-f", "-o", "json", *as_alice)
        seen = [json.loads(await tail.stdout.readline())["data"]]
        await client.claim("pool", namespace=world.namespace, id="second")
        while seen[-1].get("claim") != "second":
            seen.append(json.loads(await tail.stdout.readline())["data"])
        assert {event["owner"] for event in seen} == {alice} and seen[0]["claim"] == "first"
        assert (await failure(client.claim("pool", namespace=world.namespace))).code == "quota_exceeded"
        assert sorted(each.claim for each in await client.list()) == ["first", "second"]
        await first.release()
        denials = [await failure(client.admin.list())]
    async with AsyncClient(url, owner=bob) as impostor:
        denials += [await failure(impostor.list()), await failure(impostor.claim("pool"))]
    assert [(each.code, "NATS denied" in each.message) for each in denials] == [("forbidden", True)] * 3

    for command in (["tail", "--owner", bob], ["tail", "--objects"], ["status"]):
        assert "NATS denied" in await world.run("sandfleet", *command, *as_alice, expect=1)
    listed = json.loads(await world.run("sandfleet", "owners", "list", "-o", "json"))["owners"]
    limits = {"namespaces": [world.namespace], "maxSandboxes": 2, "fallbackMaxSandboxes": 100}
    assert {"owner": alice, "account": True} | limits in listed


async def test_a_tenant_reaches_nothing_of_another_by_any_subject_or_reply_subject(world):
    await world.full_pool(2)
    alice, bob = world.owner, f"{world.owner}-b"
    url = await add_tenant(world, alice, "--namespaces", world.namespace)
    without_permissions(world)
    overheard, denied = [], []

    async def note(message):
        overheard.append(message)

    async def note_denial(error):
        denied.append(error)

    spy = await nats.connect(url, error_cb=note_denial)

    async def is_unconfined():
        denied.clear()
        await spy.publish("anything")
        await until_nats_has_read(spy)
        return not denied

    await eventually(is_unconfined)
    await spy.subscribe(">", cb=note)
    await until_nats_has_read(spy)
    bobs = (await world.claim("bobs", owner=bob))["sandbox"]
    delivered = await world.listen(f"sandfleet.*.*.{bob}")
    targets = [
        f"sandfleet.api.release.{bob}",
        f"sandfleet.claims.submit.{bob}",
        f"sandfleet.claims.release.{bob}",
        f"sandfleet.claims.result.{bob}.bobs",
        f"sandfleet.events.{bob}.claimer.forged",
        f"sandfleet.internal.records.{bob}.bobs",
        "sandfleet.admin.release",
        "$JS.API.STREAM.PURGE.SANDFLEET_RESULTS",
        "$JS.API.STREAM.DELETE.SANDFLEET_EVENTS",
    ]
    created = (await stream_info(world.bus, "SANDFLEET_EVENTS")).created
    for target in targets:
        await spy.publish(target, json.dumps({"sandbox": bobs["id"]}).encode())
        # The claimer and JetStream itself each answer one of these.
        await spy.publish(f"sandfleet.api.list.{alice}", b"{}", reply=target)
        await spy.publish(f"sandfleet.claims.submit.{alice}", b"unreadable", reply=target)
    await eventually_equal(lambda: _count(world, alice), len(targets))
    own = json.loads((await spy.request(f"sandfleet.api.claim.{alice}", world.claim_body("own"), 30)).data)
    await spy.close()

    assert own["status"] == "claimed"
    assert delivered == []
    assert (await world.ask("get", {"claim": "bobs"}, bob))["sandbox"]["state"] == "running"
    [result] = await world.stored("SANDFLEET_RESULTS", f"sandfleet.claims.result.{bob}.*")
    assert json.loads(result.body)["sandbox"]["id"] == bobs["id"]
    assert await world.events("forged", bob) == []
    assert (await stream_info(world.bus, "SANDFLEET_EVENTS")).created == created
    assert [m for m in overheard if m.subject.startswith(f"sandfleet.events.{alice}.")]
    assert not [
        m for m in overheard if m.subject.startswith(("sandfleet.objects", "sandfleet.internal.watch"))
    ]
    assert not [m for m in overheard if bobs["name"].encode() in m.data or bobs["token"].encode() in m.data]


async def _count(world, owner):
    return len(await world.events("claim_rejected", owner))


@pytest.mark.system
async def test_rotating_and_removing_a_tenant_disturb_no_claim_that_waits(world):
    await world.apply_pool(0)
    url = await add_tenant(world, world.owner, "--namespaces", world.namespace)
    async with AsyncClient(url, owner=world.owner) as client:
        waiting = asyncio.ensure_future(client.claim("pool", namespace=world.namespace))
        await world.wait_until_waiting(1)
        other = f"Other_{world.owner}"
        old = await add_tenant(world, other, "--max-lifetime", "1h")
        new = await add_tenant(world, other, "--rotate")
        assert await add_tenant(world, other) == new != old
        assert (await failure(AsyncClient(old).__aenter__())).code == "forbidden"
        await world.scale(1)
        assert (await waiting).state == "running"

    bus = await Bus(new).connect("test")
    await world.run("sandfleet", "owners", "remove", other)
    await eventually(lambda: not bus.connected)
    await bus.close()
    assert "there is no tenant" in await world.run("sandfleet", "owners", "remove", other, expect=1)
    elsewhere = ("sandfleet", "owners", "add", other, "--system-namespace", world.namespace)
    assert "there is no Secret" in await world.run(*elsewhere, expect=1)
    assert "must be 1-63" in await world.run("sandfleet", "owners", "add", 'a"b', expect=1)


async def test_history_pages_through_one_owners_events(world):
    for number in range(205):
        for owner in (world.owner, "somebody-else"):
            await world.bus.publish_acked(f"sandfleet.events.{owner}.claimer.test", b'{"id": %d}' % number)
    first = await world.ask("history", {"sinceSeconds": 3600})
    second = await world.ask("history", {"pageToken": first["nextPageToken"]})
    assert [event["id"] for event in first["events"] + second["events"]] == list(range(205))
    assert (first["more"], second["more"]) == (True, False)

    now = await world.ask("history", {})
    await world.bus.publish_acked(f"sandfleet.events.{world.owner}.claimer.test", b'{"id": "later"}')
    assert now["events"] == []
    for page in (now, second):
        assert (await world.ask("history", {"pageToken": page["nextPageToken"]}))["events"] == [
            {"id": "later"}
        ]
    await world.bus.jetstream_request(
        "$JS.API.STREAM.PURGE.SANDFLEET_EVENTS", b'{"filter": "sandfleet.events.*.claimer.test"}'
    )


async def test_a_denied_call_says_so_at_once(world):
    gateway_url = world.stack.service_env("gateway")["SANDFLEET_NATS_URL"]
    bus = await Bus(gateway_url).connect("test", "_INBOX.gateway")
    with pytest.raises(Denied, match=r"publish to \$JS.API.STREAM.INFO.SANDFLEET_CLAIMS"):
        await bus.request("$JS.API.STREAM.INFO.SANDFLEET_CLAIMS", timeout=3600)
    with pytest.raises(Denied, match=r"subscribe to sandfleet.claims.result.>"):
        async with bus.subscription("sandfleet.claims.result.>", asyncio.sleep):
            await asyncio.Future()
    assert await stream_info(bus, "SANDFLEET_ROUTES")
    await bus.close()

    bus = await Bus(gateway_url).connect("test")
    for _ in range(2):
        with pytest.raises(Denied, match=r"subscribe to _INBOX"):
            await bus.request("$JS.API.STREAM.INFO.SANDFLEET_ROUTES", timeout=3600)
    await bus.close()

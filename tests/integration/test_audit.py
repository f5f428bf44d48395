"""Audit events: who is named, and that each act has exactly one, whatever fails in between."""

import asyncio
import contextlib
import json
import os
import time

import pytest

from sandfleet.bus import Bus, Refused, StreamSpec
from sandfleet.bus.streams import count_messages, ensure_stream, stream_info
from sandfleet.claimer.audit.shares import AuditShares
from sandfleet.cli.access.tenant_store import change_tenants
from sandfleet.client import AsyncClient
from sandfleet.messages.actors import OWNER, voucher_for
from sandfleet.resources.keys.api_keys import ApiKey, hash_of, new_key, remove_keys, store_key
from sandfleet.resources.names import SANDBOX_CLAIMS, SANDBOXES, SYSTEM_NAMESPACE, TEMPLATE_BUILDS
from sandfleet.runtime.audit.log import AuditLog, Entry
from tests.support.agent_pools import agent_spec, api_key
from tests.support.builds import start_build
from tests.support.nats_servers import NatsServer
from tests.support.traffic_policies import REJECT_ALL, apply_policy, delete_policy
from tests.support.waiting import eventually, eventually_equal

AUDIT = "SANDFLEET_AUDIT"
LOSSY = {"accept_data_loss": True}
pytestmark = pytest.mark.system


async def acts(world, **filters):
    """Each as its type and its actor, in the order of their times."""
    found = await world.client.admin.events.list(audit=True, limit=1000, oldest_first=True, **filters)
    return [f"{event.kind} by {event.data.actor}" for event in sorted(found, key=lambda event: event.time)]


async def expect(world, expected, *, in_order=True, **filters):
    async def found():
        listed = await acts(world, **filters)
        return listed if in_order else sorted(listed)

    await eventually_equal(found, expected if in_order else sorted(expected), 30)


async def new_holder(world, name, owner=None):
    """A key's hash, and a client as the E2B API makes one for its holder."""
    key, owner = new_key(), owner or world.owner
    await store_key(
        world.kube, SYSTEM_NAMESPACE, key, ApiKey(name=name, owner=owner, namespace=world.namespace)
    )
    return hash_of(key), AsyncClient(
        owner=world.owner, bus=world.bus, voucher=voucher_for(hash_of(key), owner)
    )


async def claim(world, client=None, **options):
    return await (client or world.client).claim("pool", namespace=world.namespace, **options)


async def kubectl_pause(world, sandbox, paused):
    accepted = {"annotations": {"sandfleet.io/accept-data-loss": "pause"}} if paused else {}
    await world.kube.patch(
        SANDBOXES, world.namespace, sandbox.name, {"metadata": accepted, "spec": {"paused": paused}}
    )


async def test_each_door_names_its_actor_and_no_caller_can_name_another(world):
    await world.full_pool(3)
    key_hash, holder = await new_holder(world, f"ci-{world.owner}")
    key = f"key ci-{world.owner}"

    first = await claim(world, holder, id="first")
    await claim(world, id="first")  # A repeat by somebody else.
    await world.client.extend(first.id, lifetime_seconds=7200)
    await holder.pause(first.id, **LOSSY)
    await kubectl_pause(world, first, False)
    await world.wait_for_state(first.id, "running")
    await world.client.pause(first.id, after_seconds=0.1, **LOSSY)
    await world.wait_for_state(first.id, "paused")
    await world.client.resume(first.id)
    await world.client.admin.release(first.id)
    await world.client.release(first.id)
    await expect(
        world,
        [
            *(f"claimed by {key}", "times_changed by owner", f"paused by {key}", "resumed by kubectl"),
            *(
                "times_changed by owner",
                "paused by timer pause",
                "resumed by owner",
                "released by administrator",
            ),
        ],
        sandbox=first.id,
    )
    assert (await world.client.get(first.id)).ended_by.kind == "administrator"

    # A made-up proof, another owner's genuine one, and a trail that kubectl has copied.
    _, stranger = await new_holder(world, f"other-{world.owner}", f"{world.owner}-b")
    forger = AsyncClient(owner=world.owner, bus=world.bus, voucher=f"{key_hash[:16]}.{'0' * 40}")
    forged, source = await claim(world, forger), await claim(world, holder, lifetime_seconds=2)
    trail = (await world.sandbox(source.name))["metadata"]["annotations"]["sandfleet.io/audit"]
    await world.kube.patch(
        SANDBOXES, world.namespace, forged.name, {"metadata": {"annotations": {"sandfleet.io/audit": trail}}}
    )
    await stranger.release(forged.id)
    await expect(world, ["claimed by owner", "released by owner"], sandbox=forged.id)

    await world.apply(SANDBOX_CLAIMS, "SandboxClaim", "job", spec={"templateName": "pool"})
    [name] = await eventually(lambda: _locked_for_object(world))
    await expect(world, ["claimed by kubectl SandboxClaim/job"], owner=name[1], namespace=world.namespace)
    await world.delete(SANDBOXES, name[0])

    await holder.secrets.create("github", "first-value")
    await world.client.secrets.update("github", "second-value")
    await world.client.secrets.delete("github")
    await remove_keys(world.kube, SYSTEM_NAMESPACE, [key_hash])

    await expect(world, [f"claimed by {key}", "ended by timer lifetime"], sandbox=source.id)
    await expect(
        world,
        ["claimed by kubectl SandboxClaim/job", "ended by kubectl"],
        owner=name[1],
        namespace=world.namespace,
    )
    of_secrets = ["secret_created", "secret_updated", "secret_deleted"]
    await expect(
        world,
        [f"secret_created by {key}", "secret_updated by owner", "secret_deleted by owner"],
        owner=world.owner,
        types=of_secrets,
    )
    of_keys = ["key_created", "key_revoked"]
    await expect(world, [f"{each} by administrator" for each in of_keys], owner=world.owner, types=of_keys)

    tail = ("sandfleet", "tail", "--audit", "--since", "10m", "--owner", world.owner)
    lines, whole = await asyncio.gather(
        world.run(*tail, "--sandbox", first.id), world.run(*tail, "-o", "json")
    )
    assert lines.split()[2:5] == [*key.split(), "claimed"]
    assert lines.splitlines()[-1].split()[2:4] == ["administrator", "released"]
    for secret in ("first-value", "second-value", key_hash, voucher_for(key_hash, world.owner), first.token):
        assert secret not in whole


async def test_a_tenants_passwords_and_a_claim_by_request_name_their_actors(world):
    await world.full_pool(1)
    key_hash, _ = await new_holder(world, "bare")
    voucher = {"Sandfleet-Actor": voucher_for(key_hash, world.owner)}
    await world.nats.request(
        f"sandfleet.api.claim.{world.owner}", world.claim_body("job"), 30, headers=voucher
    )

    tenant = f"{world.owner}-t"
    for password in "first-password", "first-password", "second-password":
        await change_tenants(world.kube, SYSTEM_NAMESPACE, lambda all_, new=password: all_ | {tenant: new})
    await change_tenants(
        world.kube, SYSTEM_NAMESPACE, lambda all_: {name: all_[name] for name in all_ if name != tenant}
    )

    await expect(world, ["claimed by key bare"], owner=world.owner, types=["claimed"])
    twice = ["key_created by administrator", "key_revoked by administrator"] * 2
    await expect(world, twice, owner=tenant, in_order=False)


async def _locked_for_object(world):
    labels = (each["metadata"] for each in await world.objects(SANDBOXES, "sandfleet.io/claim"))
    owners = ((meta["name"], meta["labels"]["sandfleet.io/owner"]) for meta in labels)
    return [each for each in owners if each[1] != world.owner]


@contextlib.asynccontextmanager
async def full_audit_stream(world):
    for size in (32768, 1024, 1):
        with contextlib.suppress(Refused):
            while True:
                await world.bus.publish_acked("sandfleet.audit.filler._._.filler", b" " * size)
    try:
        yield
    finally:
        await world.bus.jetstream_request(
            f"$JS.API.STREAM.PURGE.{AUDIT}", b'{"filter": "sandfleet.audit.filler.>"}'
        )


async def test_acts_get_their_events_once_after_a_crash_and_after_nats_was_away(world):
    await world.full_pool(4)
    await world.bus.jetstream_request(f"$JS.API.STREAM.PURGE.{AUDIT}")
    await world.restart("claimer", audit_megabytes=1, audit_hours=5)
    config = (await stream_info(world.bus, AUDIT)).config
    assert (config["max_age"], config["max_bytes"]) == (5 * 3600 * 10**9, 1 << 20)
    key = f"key ci-{world.owner}"
    _, holder = await new_holder(world, key.split()[1])
    released, deleted = await claim(world), await claim(world)
    await expect(world, ["claimed by owner"] * 2, owner=world.owner, types=["claimed"])

    # NATS takes no audit event, so the claimer dies between each of these acts and its event.
    async with full_audit_stream(world):
        paused = await claim(world, holder)
        await holder.pause(paused.id, **LOSSY)
        await world.client.resume(paused.id)
        await holder.release(released.id)
        await holder.secrets.create("github", "value")
        await holder.secrets.delete("github")
        assert await acts(world, sandbox=paused.id) == []
        await world.kill("claimer")

    # Neither a claimer nor NATS sees these.
    await world.stop("nats")
    await world.delete(SANDBOXES, deleted.name)
    await kubectl_pause(world, paused, True)
    brief, _ = await new_holder(world, f"brief-{world.owner}")
    await remove_keys(world.kube, SYSTEM_NAMESPACE, [brief])
    await apply_policy(world, "closed", REJECT_ALL, labels={"no": "pod"})
    await world.start_nats()
    await world.start("claimer")

    expected = [
        *("claimed by owner", f"released by {key}"),
        *("claimed by owner", "ended by unknown"),
        *(f"claimed by {key}", f"paused by {key}", "resumed by owner", "paused by kubectl"),
        *(f"secret_created by {key}", f"secret_deleted by {key}"),
        *("key_created by administrator", "key_created by administrator", "key_revoked by administrator"),
    ]
    await expect(world, expected, owner=world.owner, in_order=False)
    await apply_policy(world, "closed", REJECT_ALL, labels={"no": "other"})
    of_policies = ["policy_created", "policy_changed", "policy_deleted"]
    await expect(
        world,
        [f"{each} by kubectl" for each in of_policies[:2]],
        namespace=world.namespace,
        types=of_policies,
    )

    # A claimer that starts afresh adds only what is new.
    await world.kill("claimer")
    await delete_policy(world, "closed")
    await world.delete(SANDBOXES, paused.name)
    await world.wait_until_gone(SANDBOXES, paused.name)
    await world.start("claimer")
    await expect(
        world, [f"{each} by kubectl" for each in of_policies], namespace=world.namespace, types=of_policies
    )
    await eventually_equal(lambda: _count(world), len(expected) + 1)


async def _count(world):
    return len(await acts(world, owner=world.owner))


async def test_g10_an_owners_flood_of_audit_events_costs_only_its_own_oldest(tmp_path):
    with NatsServer(tmp_path, f'jetstream {{ store_dir: "{tmp_path}" }}') as server:
        await eventually(server.is_listening)
        bus = await Bus(f"nats://127.0.0.1:{server.port}").connect("test")
        spec = StreamSpec(
            name=AUDIT, subjects=("sandfleet.audit.>",), max_bytes=1 << 20, refuses_when_full=True
        )
        await ensure_stream(bus, spec)
        log, shares = AuditLog(bus, "claimer"), AuditShares(bus, 0.5)
        log.grew.connect(shares.note)
        trimming = asyncio.create_task(shares.run())
        try:
            await log.store(Entry("key", "key_created", OWNER, time.time(), "", {"owner": "flooder"}))
            for owner, count in ("early", 900), ("flooder", 4000), ("late", 300):
                for number in range(count):
                    await log.store(Entry(str(number), "claimed", OWNER, time.time(), "", {"owner": owner}))

            async def held(subjects):
                return await count_messages(bus, AUDIT, f"sandfleet.audit.{subjects}")

            assert (await held("early.>"), await held("late.>")) == (900, 300)
            assert (await held("flooder._._.0"), await held("flooder._._.3999")) == (0, 1)
            assert await held("flooder._._.key.admin") == 1
        finally:
            trimming.cancel()
            await bus.close()


async def test_an_idle_pause_a_wake_and_a_forks_child_name_their_actors(live_world):
    world = live_world
    await world.apply_pool(0, **agent_spec(claimDefaults={"createOnNoStock": True}))
    _, holder = await new_holder(world, f"ci-{world.owner}")
    sandbox = await claim(world, pause_when_idle_seconds=1, auto_resume=True)
    await world.wait_for_state(sandbox.id, "paused")
    await sandbox.start("sleep 600")
    await expect(
        world, ["claimed by owner", "paused by timer idle", "resumed by traffic"], sandbox=sandbox.id
    )

    await holder.fork(sandbox.id, id="twin")
    await expect(
        world, [f"claimed by key ci-{world.owner}"], owner=world.owner, claim="twin-0", types=["claimed"]
    )


async def test_a_build_is_audited_once_at_each_door(live_world):
    world, recipe = live_world, {"fromImage": "python:3.12-slim"}
    _, holder = await new_holder(world, f"ci-{world.owner}")
    await holder.templates.build("one", image=recipe["fromImage"], namespace=world.namespace)
    repeated = await start_build(world, "two", **recipe)
    await repeated.ask("start-build", build=repeated.id, steps=[], **recipe)
    spec = {"owner": world.owner, "template": "three", "recipe": recipe}
    await world.apply(TEMPLATE_BUILDS, "TemplateBuild", "by-hand", spec=spec)

    expected = [f"build_requested by {actor}" for actor in (f"key ci-{world.owner}", "owner", "kubectl")]
    await expect(world, expected, owner=world.owner, service="template-builder")


async def test_e2b_serves_a_keys_own_events_also_after_the_end(e2b_world):
    world = e2b_world

    async def ask(method, path, key=None, **body):
        headers = {"X-API-KEY": key or os.environ["E2B_API_KEY"]}
        url = os.environ["E2B_API_URL"] + path
        async with world.http.request(method, url, headers=headers, json=body or None) as answer:
            return answer.status, json.loads(await answer.read() or "null")

    async def types(path):
        status, events = await ask("GET", path)
        assert status == 200, events
        return [event["type"].removeprefix("sandbox.lifecycle.") for event in events]

    await world.full_pool(1, "base", **agent_spec(claimDefaults=None, firewall={}))
    sandbox = (await ask("POST", "/sandboxes", templateID="base", envVars={"TOKEN": "hush"}))[1]["sandboxID"]
    for method, path, body in (
        ("POST", "/timeout", {"timeout": 900}),
        ("PUT", "/network", {"denyOut": ["203.0.113.0/24"]}),
        ("POST", "/snapshots", {"name": "kept"}),
        ("POST", "/pause", {"memory": True}),
        ("POST", "/connect", {"timeout": 900}),
        ("DELETE", "", {}),
    ):
        status, reply = await ask(method, f"/sandboxes/{sandbox}{path}", **body)
        assert status < 300, reply

    own, story = (
        f"/events/sandboxes/{sandbox}",
        ["created", "updated", "updated", "checkpointed", "paused", "resumed", "killed"],
    )
    assert await types(f"{own}?orderAsc=true") == story
    assert await types("/events/sandboxes") == story[::-1]
    assert await types("/events/sandboxes?offset=1&limit=2") == ["resumed", "paused"]
    assert await types(f"{own}?types=sandbox.lifecycle.created&types=sandbox.lifecycle.killed") == [
        "killed",
        "created",
    ]
    assert await types(f"{own}?offset=50") == []
    _, events = await ask("GET", own)
    assert {event["eventData"]["actor"]["kind"] for event in events} == {"key"}
    assert {(each["sandboxId"], each["sandboxTemplateId"], each["sandboxTeamId"]) for each in events} == {
        (sandbox, "base", world.owner)
    }
    assert events[0]["eventData"]["kill_reason"] == "released" and "hush" not in json.dumps(events)

    for other in await api_key(world, f"{world.owner}-b"), await api_key(world, namespace="default"):
        assert await ask("GET", "/events/sandboxes", other) == (200, [])
        assert (await ask("GET", own, other))[0] == 404
    assert (await ask("GET", "/events/sandboxes/a.%3E"))[0] == 404
    for query in ("limit=0", "limit=101", "offset=-1", "orderAsc=maybe", "types=other", "since=1"):
        status, reply = await ask("GET", f"{own}?{query}")
        assert status == 400 and query.partition("=")[0] in reply["message"]

"""A sandbox's network rules through claims, updates, pauses, snapshots and dying claimers (G14)."""

import base64
import contextlib
import os
import signal

import e2b
import pytest

from sandfleet.kube import Rejected
from sandfleet.kube.resource import SECRETS
from sandfleet.resources import names
from sandfleet.resources.keys import agent_keys
from sandfleet.resources.keys.generated import new_signing_key
from tests.support.agent_pools import agent_spec, claim, container_of
from tests.support.internet import LINK_LOCAL, PUBLIC
from tests.support.pauses import done, once, refused
from tests.support.pod_processes import FIREWALL, find_pod_process
from tests.support.traffic_policies import apply_policy, programmed
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition

A, B, C = PUBLIC[:3]
# Prints the addresses that take a connection.
DIAL = f'for to in {A} {B} {C} {LINK_LOCAL}; do bash -c ": </dev/tcp/$to/8000 && echo $to" 2>&-; done; true'


def only(*addresses):
    return {"allowInternetAccess": False, "allowOut": list(addresses)}


def pool_spec(**changes):
    return agent_spec(firewall={"defaults": {"denyOut": [A]}}, **changes)


async def reached(sandbox):
    return (await sandbox.run(DIAL)).stdout.split()


async def sandbox_claim(world, name, network):
    """Returns its Completed condition."""
    spec = {"templateName": "pool", "network": network}
    await world.apply(names.SANDBOX_CLAIMS, "SandboxClaim", name, spec=spec)

    async def completed():
        obj = await world.kube.get(names.SANDBOX_CLAIMS, world.namespace, name)
        return obj.get("status", {}).get("phase") == "Completed" and condition(obj, "Completed")

    return await eventually(completed)


@contextlib.asynccontextmanager
async def stopped_firewall(world, name):
    firewall = find_pod_process((await world.pod_of(name))["metadata"]["uid"], FIREWALL)
    os.kill(firewall.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(firewall.pid, signal.SIGCONT)


async def test_a_pool_without_the_firewall_refuses_rules_by_name_and_spends_nothing(world):
    await world.full_pool(1)
    warm = await world.warm_names()

    for fields in ({"network": only(A)}, {"requiredFeatures": ["firewall"]}):
        error = (await world.claim("job", **fields))["error"]
        assert error["code"] == "invalid" and "does not run the firewall (spec.firewall)" in error["message"]
    assert "does not run the firewall" in (await sandbox_claim(world, "closed", only(A)))["message"]
    assert (
        "network.denyout: unknown field" in (await sandbox_claim(world, "typo", {"denyout": [A]}))["message"]
    )
    with pytest.raises(Rejected, match="network cannot be changed"):
        await sandbox_claim(world, "closed", only(B))

    sandbox = await claim(world, network={"allowInternetAccess": True})
    assert sandbox.name in warm and sandbox.network is None
    await done(world, "update-network", sandbox, network={})
    for verb, fields in (("update-network", {"network": only(A)}), ("denials", {})):
        code, message = await refused(world, verb, sandbox, **fields)
        assert code == "invalid" and "lacks the firewall" in message


async def test_g14_a_claims_rules_replace_the_defaults_and_each_update_holds_from_its_reply(
    live_world, internet
):
    world = live_world
    await world.full_pool(2, **pool_spec())
    plain, sandbox = await claim(world), await claim(world, network=only(A, LINK_LOCAL))

    assert await reached(sandbox) == [A]
    assert (await reached(plain), plain.network.deny_out) == ([B, C], [A])
    denials = (await world.ask("denials", {"sandbox": sandbox.id}))["denials"]
    expected = {
        f"{B}:8000": "allowInternetAccess",
        f"{C}:8000": "allowInternetAccess",
        f"{LINK_LOCAL}:8000": "boundary",
    }
    assert {f"{each['address']}:{each['port']}": each["source"] for each in denials} == expected
    stranger = await world.ask("denials", {"sandbox": sandbox.id}, owner="stranger")
    assert stranger["error"]["code"] == "not_found"

    async def reported():
        events = [
            each for each in await world.events("egress_denied", world.owner) if each["sandbox"] == sandbox.id
        ]
        return {each["destination"]: each["reason"] for each in events}

    await eventually_equal(reported, expected)

    for network, addresses in ((only(B), [B]), ({}, [A, B, C]), (only(B), [B])):
        assert (await done(world, "update-network", sandbox, network=network))["network"] == network
        assert await reached(sandbox) == addresses
    code, message = await refused(world, "update-network", sandbox, network=only(C, "no such host"))
    assert (code, await reached(sandbox)) == ("invalid", [B]) and "allowOut.1: 'no such host'" in message

    edit = {"metadata": {"annotations": {names.NETWORK_ANNOTATION: "{"}}}
    await world.kube.patch(names.SANDBOXES, world.namespace, sandbox.name, edit)
    await eventually_equal(lambda: reached(sandbox), [])


async def test_g14_a_job_that_ends_at_once_still_leaves_its_denials(live_world, internet):
    world = live_world
    await world.full_pool(1, **pool_spec())

    async with await claim(world, network=only(B, C)) as sandbox:
        await sandbox.run(f": </dev/tcp/{A}/8000")

    assert [each["destination"] for each in await world.some_events("egress_denied")] == [f"{A}:8000"]
    assert f"denied tcp to {A}:8000" in await world.run(
        "sandfleet", "tail", "--since=1h", f"--owner={world.owner}"
    )
    assert "sandfleet tail" in (await refused(world, "denials", sandbox))[1]


@pytest.mark.system
async def test_g14_rules_outlast_each_kind_of_pause_and_a_paused_sandbox_takes_updates(live_world, internet):
    world = live_world
    spec = pool_spec(volumeClaimTemplates=None)  # With volumes, no resume takes a warm Pod.
    container_of(spec).pop("volumeMounts")
    await world.full_pool(1, **spec)
    sandbox = await claim(world, network=only(A))

    await sandbox.pause(mode="memory")
    await done(world, "update-network", sandbox, network=only(B))
    await sandbox.resume()
    assert await reached(sandbox) == [B]

    for mode, address in (("files", A), ("volumes", C)):
        await world.wait_until_full(1)
        [warm] = await world.warm_names()
        await sandbox.pause(mode=mode, accept_data_loss=True)
        await once(world, sandbox, lambda stored: stored.reason == "Paused")
        assert (await refused(world, "denials", sandbox))[0] == "wrong_state"
        await done(world, "update-network", sandbox, network=only(address))
        await sandbox.resume()

        assert await reached(sandbox) == [address]
        # Only a restore keeps a warm Pod out of reach until it has the sandbox's rules.
        assert ((await world.pod_of(sandbox.name))["metadata"]["name"] == warm) == (mode == "files")


@pytest.mark.system
async def test_g14_snapshots_and_forks_keep_the_rules_and_no_start_command_runs_without_them(
    live_world, internet
):
    world = live_world
    preparation = {"startCommand": f"({DIAL}) > /tmp/new; mv /tmp/new /tmp/at-start", "readyCommand": "true"}
    await world.full_pool(1, **pool_spec(preparation=preparation))
    await world.apply_pool(
        0, "open", **{field: each for field, each in pool_spec().items() if field != "firewall"}
    )
    source = await claim(world, network=only(A))
    await source.run("until [ -e /tmp/at-start ]; do sleep 0.05; done; rm /tmp/at-start")
    snapshot = await world.client.snapshot(source.id)
    await done(world, "update-network", source, network=only(B))

    [inheriting] = (await source.fork()).sandboxes
    [own] = (await source.fork(network=only(C))).sandboxes
    restored = await world.client.claim(snapshot=snapshot.id)
    opened = await world.client.claim(snapshot=snapshot.id, network={})

    for sandbox, addresses in ((inheriting, [B]), (own, [C]), (restored, [A]), (opened, [A, B, C])):
        at_start = await sandbox.run("until [ -e /tmp/at-start ]; do sleep 0.05; done; cat /tmp/at-start")
        assert at_start.stdout.split() == await reached(sandbox) == addresses
    error = (await world.claim("elsewhere", pool="open", snapshot=snapshot.id))["error"]
    assert (
        error["code"] == "invalid" and "snapshot's): pool open does not run the firewall" in error["message"]
    )

    assert (await sandbox_claim(world, "job", only(B)))["reason"] == "AllReplicasClaimed"
    [held] = (await world.ask("list", {}, owner=f"ns-{world.namespace}"))["sandboxes"]
    assert held["network"] == only(B)


@pytest.mark.system
async def test_g14_no_reply_comes_before_the_push_and_another_claimer_finishes_it(live_world, internet):
    world = live_world
    await world.full_pool(1, **pool_spec())
    [name], results = await world.warm_names(), await world.results()

    async def is_locked():
        return names.NETWORK_ANNOTATION in (await world.sandbox(name))["metadata"].get("annotations", {})

    async with stopped_firewall(world, name):
        await world.submit(world.claim_body("job", network=only(A)))
        await eventually(is_locked)
        assert (await world.ask("explain", {"claim": "job"}))["status"] == "waiting"
        await world.kill("claimer")
    assert not results
    await world.start("claimer")

    await eventually(lambda: results)
    assert (results[0]["status"], results[0]["sandbox"]["name"]) == ("claimed", name)
    sandbox = await world.client.get(claim="job")
    assert await reached(sandbox) == [A]

    async with stopped_firewall(world, name):
        code, message = await refused(world, "update-network", sandbox, network=only(B))
        assert code == "timeout" and "not in force" in message and "the claimers keep trying" in message
        await world.kill("claimer")
    await world.start("claimer")
    await eventually_equal(lambda: reached(sandbox), [B])


@pytest.mark.system
async def test_g14_e2b_code_that_restores_or_connects_stays_closed(e2b_world, internet):
    await e2b_world.apply_pool(0, "base", **agent_spec(firewall={}))
    source = await e2b.AsyncSandbox.create(allow_internet_access=False, network={"allow_out": [B]})
    snapshot = await source.create_snapshot()
    await source.pause()

    for sandbox in (
        await e2b.AsyncSandbox.create(snapshot.snapshot_id),
        await e2b.AsyncSandbox.connect(source.sandbox_id),
    ):
        info = await sandbox.get_info()
        assert (info.allow_internet_access, info.network["allow_out"]) == (False, [B])
        assert (await sandbox.commands.run(DIAL)).stdout.split() == [B]


@pytest.mark.system
async def test_g14_rules_and_policies_outlast_the_loss_of_nats_and_a_new_agent_key(live_world, internet):
    world, place = live_world, (SECRETS, names.SYSTEM_NAMESPACE, agent_keys.SECRET_NAME)
    await world.apply_pool(0, **pool_spec())
    await apply_policy(world, "not-c", {"action": "reject", "to": [{"cidr": f"{C}/32"}]})
    await programmed(world, "not-c")
    old = await claim(world, network=only(B, C))
    keys = base64.b64decode((await world.kube.get(*place))["data"][agent_keys.FIELD]).decode()

    await world.kube.patch(*place, {"stringData": {agent_keys.FIELD: f"{new_signing_key()},{keys}"}})
    await world.wipe_nats()
    await world.restart("claimer")
    await world.wait_until_healthy()

    await eventually_equal(lambda: reached(old), [B])
    await done(world, "update-network", old, network=only(A, C))
    assert await reached(old) == [A]
    new = await claim(world, network=only(B, C))
    assert await reached(new) == [B]

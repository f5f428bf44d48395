"""Secrets on their way out of a sandbox: who gets them, and where they never are."""

import asyncio
import base64
import json
import secrets
import subprocess

import e2b
import pytest

from sandfleet.client import AsyncClient, SandfleetError
from sandfleet.kube import Rejected
from sandfleet.kube.resource import PODS
from sandfleet.resources.names import CHECKPOINTS, NETWORK_ANNOTATION, SANDBOX_CLAIMS, SANDBOXES
from tests.support.agent_pools import agent_spec, api_key, claim
from tests.support.stream_contents import all_stored
from tests.support.waiting import eventually_equal

BEARER = "Bearer ${e2b.secrets.key}"


def new_value():
    return f"never-shown-{secrets.token_hex(12)}"


def headers_for(host="api.test", **headers):
    return {"rules": {host: [{"transform": {"headers": headers}}]}}


async def sent(internet, sandbox, url="https://api.test/"):
    """The two headers as the last server on the way got them."""
    before = len(internet.requests)
    result = await sandbox.run(f"curl -sSfL '{url}'")
    assert result.exit_code == 0 and len(internet.requests) > before, result.stderr
    return tuple(map(internet.requests[-1].headers.get, ("Authorization", "X-Key")))


async def test_g14_a_secret_reaches_its_host_and_is_nowhere_else(e2b_world, internet):
    world, (first, second, literal) = e2b_world, (new_value() for _ in range(3))
    await world.full_pool(1, **agent_spec(firewall={}))
    network = headers_for(Authorization=BEARER, **{"X-Key": literal})
    with pytest.raises(SandfleetError, match=r"invalid.*'key', which does not exist"):
        await claim(world, network=network)
    refused = await world.claim("raw", network=network)
    assert "no placeholder" in refused["error"]["message"] and literal not in json.dumps(refused)

    await e2b.AsyncSecret.create("key", f"{first}\n")
    made = await e2b.AsyncSandbox.create("pool", network=network)
    sandbox = await world.client.get(made.sandbox_id)
    assert await sent(internet, sandbox) == (f"Bearer {first}", literal)
    for elsewhere in ("http://api.test/", "https://api.test/redirect?to=https://other.test/"):
        assert await sent(internet, sandbox, elsewhere) == (None, None)

    await world.client.secrets.update("key", second)
    await eventually_equal(lambda: sent(internet, sandbox), (f"Bearer {second}", literal))
    await sandbox.run("echo never-shown-control > ~/control")
    snapshot = await sandbox.take_snapshot()
    copy = await world.client.claim(snapshot=snapshot.id)
    assert await sent(internet, copy) == (f"Bearer {second}", literal)

    places = "/home/user /etc /run /run/sandfleet-trust /tmp /var/tmp /dev/shm /proc/[0-9]*/environ"
    search = f"find {places} -xdev -type f -exec grep -ashoE 'never-[s]hown-[a-z0-9]+' {{}} +"
    for each in (sandbox, copy):
        assert (await each.run(search, user="root")).stdout.split() == ["never-shown-control"]
    await world.client.secrets.delete("key")
    await eventually_equal(lambda: sent(internet, sandbox), (None, literal))
    assert "'key', which does not exist" in (await world.some_events("header_dropped"))[0]["message"]

    values = [first, second, literal]
    values += [base64.b64encode(value.encode()).decode().rstrip("=") for value in values]
    shown = await all_stored(world.bus) + repr(await made.get_info())
    assert BEARER in shown and not any(value in shown for value in values)

    def files_with(*texts):
        """etcd's files have every version of every object. The logs, snapshots and inventory are here too."""
        command = ["grep", "-rlsaF", "-D", "skip", *(f"-e{text}" for text in texts), world.stack.directory]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.splitlines()

    assert any("etcd" in path for path in await asyncio.to_thread(files_with, BEARER))
    assert await asyncio.to_thread(files_with, *values) == []


@pytest.mark.system
async def test_g14_only_what_the_owner_asked_for_gets_its_secrets(live_world, internet):
    world, value = live_world, new_value()
    await world.full_pool(2, **agent_spec(firewall={}))
    await world.client.secrets.create("key", value)
    network = headers_for(Authorization=BEARER)
    sealed = headers_for(Authorization=await world.client.secrets.seal(value))
    for borrowed in (network, sealed):
        assert (await world.claim("theirs", "another", network=borrowed))["error"]["code"] == "invalid"
    spec = {"templateName": "pool", "network": headers_for(Authorization=value)}
    with pytest.raises(Rejected, match="in the clear") as refusal:
        await world.apply(SANDBOX_CLAIMS, "SandboxClaim", "literal", spec=spec)
    assert value not in str(refusal.value)

    sandbox, plain = await claim(world, network=network), await claim(world)
    assert await sent(internet, sandbox) == (f"Bearer {value}", None)
    snapshot = await sandbox.take_snapshot()
    genuine = (await world.sandbox(sandbox.name))["metadata"]["annotations"][NETWORK_ANNOTATION]
    forged = genuine.replace("api.test", "evil.test")
    for target, rules in ((sandbox, forged), (plain, genuine)):
        patch = {"metadata": {"annotations": {NETWORK_ANNOTATION: rules}}}
        await world.kube.patch(SANDBOXES, world.namespace, target.name, patch)
    await world.some_events("header_dropped", 2)
    await eventually_equal(lambda: sent(internet, sandbox), (None, None))
    assert await sent(internet, sandbox, "https://evil.test/") == await sent(internet, plain) == (None, None)
    assert (await world.client.get(sandbox.id)).network.rules is None

    [checkpoint] = await world.objects(CHECKPOINTS)
    place, patch = (world.namespace, checkpoint["metadata"]["name"]), {"status": {"network": forged}}
    await world.kube.patch(CHECKPOINTS, *place, patch, subresource="status")
    await world.restart("claimer")  # So that it has seen that.
    with pytest.raises(SandfleetError, match="changed outside Sandfleet"):
        await world.client.claim(snapshot=snapshot.id)

    await sandbox.update_network(headers_for(Authorization=BEARER, **{"X-Key": "literal"}))
    assert await sent(internet, sandbox) == (f"Bearer {value}", "literal")
    await api_key(world)
    await world.run("sandfleet", "owners", "remove", world.owner)
    assert (await world.ask("secrets", {}))["secrets"] == []
    assert (await world.ask("seal", {"values": ["a"]}))["error"]["code"] == "forbidden"
    await world.run("sandfleet", "owners", "add", world.owner, "--namespaces", world.namespace)
    await world.client.secrets.create("key", "of-the-next-tenant")
    sandbox = await world.client.get(sandbox.id)
    await eventually_equal(lambda: sent(internet, sandbox), (None, None))
    assert not any("next-tenant" in str(each.headers) for each in internet.requests)


@pytest.mark.system
async def test_new_rules_see_what_any_replica_has_answered_though_caches_lag(live_world, internet):
    world, network = live_world, headers_for(Authorization=BEARER)
    await world.full_pool(2, **agent_spec(firewall={}))
    await world.client.secrets.create("key", "first")
    sandbox = await claim(world, network=network)
    await world.start("claimer-2")
    await world.stop("watcher")
    for index in range(6):
        await world.client.secrets.create(name := f"key-{index}", "old")
        await world.client.secrets.update(name, f"new-{index}")
        await sandbox.update_network(headers_for(Authorization=f"${{e2b.secrets.{name}}}"))
        assert await sent(internet, sandbox) == (f"new-{index}", None)
    await world.client.secrets.delete("key")
    with pytest.raises(SandfleetError, match="does not exist"):
        await sandbox.update_network(network)


@pytest.mark.system
async def test_g14_headers_follow_a_pause_a_fork_and_a_sandbox_claim(live_world, internet):
    world, network = live_world, headers_for(Authorization=BEARER)
    await world.apply_pool(0, **agent_spec(firewall={}))
    await world.client.secrets.create("key", "old")
    sandbox = await claim(world, network=network, create_on_no_stock=True)
    await sandbox.pause(mode="files")
    await world.wait_until_gone(PODS, sandbox.name)
    await world.client.secrets.update("key", "new")
    await sandbox.resume()
    assert await sent(internet, sandbox) == ("Bearer new", None)
    for own, expected in ((None, "Bearer new"), (headers_for(Authorization="literal"), "literal")):
        [child] = (await sandbox.fork(network=own, create_on_no_stock=True)).sandboxes
        assert await sent(internet, child) == (expected, None)

    async with AsyncClient(owner=f"ns-{world.namespace}", bus=world.bus) as client:
        await client.secrets.create("key", "of-the-namespace")
        await world.apply(
            SANDBOX_CLAIMS, "SandboxClaim", "it", spec={"templateName": "pool", "network": network}
        )

        async def phase():
            return (
                (await world.kube.get(SANDBOX_CLAIMS, world.namespace, "it")).get("status", {}).get("phase")
            )

        await eventually_equal(phase, "Completed")
        [claimed] = await client.list()
        assert await sent(internet, claimed) == ("Bearer of-the-namespace", None)

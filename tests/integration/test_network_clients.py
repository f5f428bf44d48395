"""Network rules through the E2B SDKs, both Python clients and the command, with real firewalls."""

import asyncio
import json
import re

import e2b
import pytest

from sandfleet.client import Client, NetworkRules, SandfleetError
from tests.support.agent_pools import agent_spec
from tests.support.agents import done
from tests.support.internet import LINK_LOCAL

HOSTS = ("api.test", "eu.files.test", "other.test")
# Prints those that answer.
FETCH = f"for host in {' '.join(HOSTS)}; do curl -s -m 20 https://$host/; done; true"
CLOSED = {"allowInternetAccess": False}


async def reached(sandbox):
    run = sandbox.commands.run if isinstance(sandbox, e2b.Sandbox | e2b.AsyncSandbox) else sandbox.run
    # In a thread, since this event loop also runs the servers.
    return tuple((await done(await asyncio.to_thread(run, FETCH))).stdout.split())


async def test_g14_e2bs_sdks_set_show_and_replace_rules(e2b_world, internet):
    await e2b_world.apply_pool(1, "base", **agent_spec(firewall={"defaults": CLOSED}))
    header = [{"transform": {"headers": {"X-Key": "sk-literal"}}}]
    network = {
        "allow_out": lambda context: [*context.rules, "*.Files.test"],
        "deny_out": [e2b.ALL_TRAFFIC],
        "dns_servers": [],
        "rules": {"api.test": header},
    }
    listed = await e2b.AsyncSandbox.create(network=network, idempotency_key="once")
    assert (
        await e2b.AsyncSandbox.create(network=network, idempotency_key="once")
    ).sandbox_id == listed.sandbox_id
    assert await reached(listed) == HOSTS[:2]
    shown = (await listed.get_info()).network
    assert (shown["allow_out"], shown["deny_out"]) == (["api.test", "*.files.test"], ["0.0.0.0/0"])
    assert list(shown["rules"]) == ["api.test"] and "sk-literal" not in str(shown)

    for words, refused in {
        "'a b.test' is not": {"allow_out": ["a b.test"]},
        "cannot be denied": {"deny_out": ["other.test"]},
        "add 0.0.0.0/0 to denyOut": {"allow_out": ["other.test"]},
        "egressProxy": {"egress_proxy": {"address": "proxy.test:1080"}},
    }.items():
        for call in (listed.update_network, lambda rules: e2b.AsyncSandbox.create(network=rules)):
            with pytest.raises(e2b.SandboxException, match=f"400.*{re.escape(words)}"):
                await call(refused)
    assert (await listed.get_info()).network == shown

    await listed.update_network(shown | {"allow_out": ["api.test", "other.test"]})
    assert await reached(listed) == ("api.test", "other.test")
    assert [each.headers.get("X-Key") for each in internet.requests] == ["sk-literal", None] * 2

    # As Harbor asks for an open sandbox, which leaves the pool's defaults.
    plain = e2b.Sandbox.create(allow_internet_access=True, network={"allow_out": []})
    assert (await reached(plain), plain.get_info().allow_internet_access) == ((), False)
    plain.update_network({})
    assert (await reached(plain), plain.get_info().allow_internet_access) == (HOSTS, None)
    plain.update_network({"allow_internet_access": False})
    assert await reached(plain) == ()
    with pytest.raises(e2b.NotFoundException):
        e2b.Sandbox.update_network("absent", {})


async def test_g14_the_command_says_what_to_allow_and_both_clients_agree(live_world, internet, tmp_path):
    world = live_world
    await world.apply_pool(1, **agent_spec(firewall={}))
    await world.run("sandfleet", "claim", "pool", "-n", world.namespace, "--id=job", "--allow=api.test")
    sandbox = await world.client.get(claim="job")
    assert await reached(sandbox) == HOSTS[:1]
    await sandbox.run(f"curl -s http://{LINK_LOCAL}:8000/; curl -s -H $'Host: \\e[2J;id' http://api.test/")

    table, advice = await world.outputs("sandfleet", "network", "denials", sandbox.id)

    assert re.search(r"^other\.test +dns +\d+ +\d+s ago +allowInternetAccess$", table, re.MULTILINE), table
    assert re.search(rf"^{LINK_LOCAL}:8000 +tcp .* boundary$", table, re.MULTILINE), table
    assert "\x1b" not in table + advice and "allowed-ranges" in advice
    [suggested] = [line.split() for line in advice.splitlines() if "sandfleet network allow" in line]
    assert set(suggested[4:]) == {*HOSTS[1:], internet.address("api.test")}  # That request named no host.
    assert re.search(r"^allow +other\.test$", await world.run(*suggested), re.MULTILINE)
    assert await reached(sandbox) == HOSTS

    saved = tmp_path / "rules.json"
    saved.write_text(await world.run("sandfleet", "network", "show", "--claim=job", "-o", "json"))
    assert "give rules" in await world.run("sandfleet", "network", "set", "--claim=job", expect=2)
    header_alone = "sandfleet", "network", "set", "--claim=job", "--header=api.test=X-Key: new"
    assert "would replace" in await world.run(*header_alone, expect=2)
    await sandbox.update_network(NetworkRules(allow_internet_access=False))
    assert (await reached(sandbox), sandbox.network.plain()) == ((), CLOSED)
    await world.run("sandfleet", "network", "set", "--claim=job", f"--network-file={saved}")

    with Client(world.stack.nats_url, owner=world.owner) as client:
        same = client.get(claim="job")
        assert same.network.plain() == json.loads(saved.read_text())
        assert "other.test" in [each.host for each in same.denials().denials]
        with pytest.raises(SandfleetError, match=r"network\.denyOut\.0: '300\.0\.0\.1'"):
            same.update_network({"deny_out": ["300.0.0.1"]})
        same.update_network({"deny_out": [internet.address("api.test")]})
        assert await reached(same) == HOSTS[1:]


@pytest.mark.system
async def test_g14_a_batch_and_a_fork_take_rules(live_world, internet):
    await live_world.apply_pool(0, **agent_spec(firewall={}))
    rules = {"allow_internet_access": False, "allow_out": ["api.test"]}
    batch = live_world.client.claim_batch("pool", 2, namespace=live_world.namespace, network=rules)
    first, second = [each.sandbox async for each in batch]

    [child] = (await first.fork(network=rules | {"allow_out": ["other.test"]})).sandboxes

    assert [await reached(each) for each in (first, second, child)] == [HOSTS[:1], HOSTS[:1], HOSTS[2:]]

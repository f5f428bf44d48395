"""The local stack enforces a sandbox's network rules, on real packets to servers of our own."""

import asyncio
import os
import signal

import pytest
from aiohttp import web

from sandfleet.client import SandfleetError
from sandfleet.devstack.e2b import pool_manifest, with_firewall
from sandfleet.devstack.host_ports import HOST_ADDRESS
from sandfleet.kube.resource import PODS
from sandfleet.resources.names import SANDBOX_SETS
from sandfleet.resources.sandboxes.firewall import FIREWALL_UNAVAILABLE
from tests.support.agent_pools import agent_spec, claim, pod_home
from tests.support.internet import ECHO_PORT, IPV6, LINK_LOCAL, PRIVATE, reached
from tests.support.pod_processes import FIREWALL, HOLDER, pod_process
from tests.support.waiting import eventually, eventually_equal

CLOSED = {"allowInternetAccess": False}


@pytest.fixture
async def host_port(live_world):
    runner = web.ServerRunner(web.Server(lambda _: asyncio.sleep(0, web.Response())))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    live_world.stack.open_host_ports([port := runner.addresses[0][1]])
    yield port
    live_world.stack.open_host_ports([])
    await runner.cleanup()


def by_address(address):
    host = f"[{address}]" if ":" in address else address
    return {f"http://{host}:8000", f"udp://{host}:{ECHO_PORT}"}


async def test_g14_rules_hold_for_every_protocol_and_for_root(live_world, internet, host_port):
    await live_world.apply_pool(0, **agent_spec(firewall={}))
    sandbox = await claim(live_world, network=CLOSED)
    public, host = by_address(internet.address("plain.test")), {f"http://{HOST_ADDRESS}:{host_port}"}
    named = {"dns://api.example.com", "http://api.example.com", "https://api.example.com"}
    reachable = {*public, *host, *named, *by_address(IPV6), *by_address(PRIVATE), "https://other.test"}
    targets = reachable | by_address(LINK_LOCAL)

    assert await reached(sandbox, *targets, user="root") == set()
    assert (internet.requests, internet.datagrams, internet.queries) == ([], [], [])

    await sandbox.update_network({})
    assert await reached(sandbox, *targets) == reachable

    allowed = ["*.example.com", internet.address("plain.test"), HOST_ADDRESS, LINK_LOCAL]
    await sandbox.update_network(CLOSED | {"allowOut": allowed})
    assert await reached(sandbox, *targets) == public | host | named
    denied = {each.host or each.address for each in (await sandbox.denials()).denials}
    assert denied >= {"other.test", IPV6, PRIVATE, LINK_LOCAL}


# Prints what it was allowed to do.
AS_ROOT = """
import glob, os, socket, struct, sys

def allowed(action):
    try:
        return action()
    except OSError:
        return False

def change_rules():
    '''Asks for the generation of the ruleset, which takes the same right as a change.'''
    netlink = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 12)
    netlink.send(struct.pack("IHHII4x", 20, 10 << 8 | 16, 1, 0, 0))
    return struct.unpack_from("H", netlink.recv(4096), 4)[0] != 2

def take_listener(name):
    node = socket.socket(socket.AF_UNIX)
    node.connect("\\0" + name)
    return socket.recv_fds(node, 1, 1)[1]

state, trust = sys.argv[1], os.environ["SSL_CERT_FILE"]
actions = {
    "read-trust": lambda: open(trust).read(),
    "write-trust": lambda: open(trust, "a"),
    "change-rules": change_rules,
    "mark": lambda: not socket.socket().setsockopt(socket.SOL_SOCKET, socket.SO_MARK, 1),
    "raw": lambda: socket.socket(socket.AF_INET, socket.SOCK_RAW, socket.IPPROTO_RAW),
    "packet": lambda: socket.socket(socket.AF_PACKET, socket.SOCK_RAW),
    "see": lambda: any(b".fire" + b"wall" in open(p, "rb").read() for p in glob.glob("/proc/*/cmdline")),
    "read-state": lambda: os.listdir(state) or True,
    "replace-mount": lambda: not os.rename(sys.argv[2] + "/tmp", sys.argv[2] + "/moved"),
    "take-control-port": lambda: take_listener("sandfleet-node-firewall"),
    "take-host-socket": lambda: take_listener("sandfleet-node"),
}
print(*(name for name, action in actions.items() if allowed(action)))
"""


async def test_g14_the_firewall_is_out_of_reach_and_its_death_closes_the_sandbox(live_world, internet):
    world, allowed, denied = live_world, *(internet.address(name) for name in ("a.test", "b.test"))
    await world.apply_pool(0, **agent_spec(firewall={}))
    sandbox = await claim(world, network={"denyOut": [denied]})
    targets = by_address(allowed) | by_address(denied)
    directory = (await pod_home(world, sandbox.name)).parent
    state = directory.parent / "firewalls" / directory.name / "state"

    result = await sandbox.run(["python3", "-c", AS_ROOT, str(state), str(directory)], user="root")
    assert result.stdout.split() == ["read-trust"], result.stderr
    assert not list(state.iterdir()), "the state is on disk"
    assert (await sandbox.run("ls -A")).stdout.split().count("run") == 0

    # The node is frozen, so the sidecar stays dead. It relays for the agent, so the command is there already.
    script = f"""
        until test -e /tmp/go; do sleep 0.02; done
        curl -so /dev/null {allowed}; echo $? >/tmp/part; mv /tmp/part /tmp/dead
    """
    await sandbox.run(f"({script}) >/dev/null 2>&1 &")
    firewall = await pod_process(world, sandbox, FIREWALL)
    world.signal("hub-node", signal.SIGSTOP)
    firewall.send(signal.SIGKILL)
    await eventually(lambda: not firewall.alive)
    (directory / "tmp/go").touch()
    await eventually((directory / "tmp/dead").exists)
    world.signal("hub-node", signal.SIGCONT)
    assert (directory / "tmp/dead").read_text() == "7\n"

    await eventually_equal(lambda: reached(sandbox, *targets), by_address(allowed))
    status = (await world.pod_of(sandbox.name))["status"]
    assert status["containerStatuses"][0]["restartCount"] == 0
    await sandbox.release()
    await eventually_equal(lambda: (directory.exists(), state.parent.exists()), (False, False))


@pytest.mark.system
@pytest.mark.parametrize("loss", ["node", "namespaces"])
async def test_g14_nothing_runs_in_a_new_network_before_its_rules_are_in_force(live_world, internet, loss):
    world, allowed, denied = live_world, *(internet.address(name) for name in ("a.test", "b.test"))
    spec = agent_spec(firewall={"defaults": CLOSED})
    command = spec["template"]["spec"]["containers"][0]["command"]
    command[-1] = f"curl -s {denied}; curl -s {allowed}\n{command[-1]}"
    await world.apply_pool(0, **spec)
    sandbox = await claim(world, network=CLOSED | {"allowOut": [allowed]})
    internet.requests.clear()

    if loss == "node":
        await world.restart("hub-node")
    else:
        os.kill((await pod_process(world, sandbox, HOLDER)).pid, signal.SIGKILL)
    assert [each.address for each in await eventually(lambda: internet.requests)] == [allowed]
    await world.wait_for_state(sandbox.id, "running")
    assert await reached(sandbox, *by_address(allowed), *by_address(denied)) == by_address(allowed)


async def test_g14_a_late_copy_of_an_update_undoes_no_later_one(live_world, internet):
    """The client repeats a request that gets no reply, and a frozen claimer may still hold the first."""
    await live_world.apply_pool(0, **agent_spec(firewall={}))
    sandbox = await claim(live_world)
    requests = await live_world.listen(f"sandfleet.api.update-network.{live_world.owner}")
    targets = by_address(internet.address("a.test"))

    await sandbox.update_network({})
    assert await reached(sandbox, *targets) == targets
    await sandbox.update_network(CLOSED)
    reply = await live_world.ask("update-network", requests[0])
    assert (reply["sandbox"]["network"], await reached(sandbox, *targets)) == (CLOSED, set())


async def assert_never_starts(world, cause):
    await world.apply_pool(1, firewall={})
    await world.wait_for_reason(FIREWALL_UNAVAILABLE, saying=cause)
    for pod in await world.objects(PODS):
        assert "waiting" in pod["status"]["containerStatuses"][0]["state"]


async def test_g14_the_simulated_node_starts_no_pod_with_a_firewall(world):
    await assert_never_starts(world, "the simulated node runs nothing")


async def test_g14_a_default_pool_without_the_firewall_refuses_rules_with_the_cause(world):
    manifest = with_firewall(pool_manifest("base"), "no nftables")
    manifest["metadata"]["namespace"] = world.namespace
    await world.kube.apply(SANDBOX_SETS, manifest)

    with pytest.raises(SandfleetError, match="no firewall here: no nftables"):
        await claim(world, "base", network=CLOSED)
    sandbox = await claim(world, "base", skip_init_runtime=True)
    with pytest.raises(SandfleetError, match="no firewall here: no nftables"):
        await sandbox.update_network(CLOSED)


async def test_g14_a_pod_on_the_machines_network_gets_no_firewall(live_world):
    await assert_never_starts(live_world, "add spec.agent")

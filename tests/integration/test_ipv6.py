"""Clusters in which pods and servers have only IPv6 addresses."""

import subprocess
import sys

from aiohttp import web

from sandfleet.bus import Bus
from sandfleet.devstack.which import which
from sandfleet.envd import caller, pod
from tests.support.agents import INIT, POD_UID, SIGNER, Agent
from tests.support.chart import FLEET, environment, render
from tests.support.intermediaries import serving
from tests.support.nats_servers import NatsServer, free_ports
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import name_of

DIAL_BOTH_FAMILIES = """
import asyncio, sys
from aiohttp import web
from sandfleet.runtime import event_loop
from sandfleet.runtime.telemetry.health import listening

async def main():
    for address in sys.argv[1:]:
        async with listening(web.AppRunner(web.Application()), address, "a test"):
            for host in ("::1", "127.0.0.1"):
                _, writer = await asyncio.open_connection(host, address.rpartition(":")[2])
                writer.close()

event_loop.run(main())
"""


def test_the_charts_services_listen_in_both_families():
    workloads = [obj for (kind, _), obj in render({"services": FLEET}).items() if kind == "Deployment"]
    addresses = {
        value
        for workload in workloads
        for name, value in environment(workload, lambda *_: "secret").items()
        if name in ("SANDFLEET_LISTEN", "SANDFLEET_PROXY_LISTEN", "SANDFLEET_HEALTH_ADDRESS")
    }
    assert len(addresses) == 8
    own_network = [which("bwrap"), "--dev-bind", "/", "/", "--unshare-net", "--die-with-parent"]
    subprocess.run(
        [*own_network, sys.executable, "-c", DIAL_BOTH_FAMILIES, *addresses], check=True, timeout=60
    )


async def test_the_gateway_reaches_a_pod_at_its_ipv6_address(world):
    await world.full_pool(1)
    [member] = await world.warm_sandboxes()
    await world.set_pod_status(name_of(member), podIP="::1", podIPs=[{"ip": "::1"}])

    async def address():
        return (await world.sandbox(name_of(member)))["status"]["podInfo"]["podIP"]

    async def answer(request):
        return web.Response(text=request.transport.get_extra_info("sockname")[0])

    async def answerer():
        async with world.http.get(sandbox.url_for(port, "/"), headers=sandbox.headers) as response:
            return await response.text()

    await eventually_equal(address, "::1")
    sandbox = await world.client.claim("pool", namespace=world.namespace)
    async with serving(answer, "::1") as port:
        await eventually_equal(answerer, "::1")


async def test_an_agent_is_initialised_at_its_ipv6_address(tmp_path):
    agent = Agent(tmp_path, [], {pod.HOST_VARIABLE: "::1"})
    try:
        agent.wait_listening()
        async with caller.connect("::1", POD_UID, port=agent.port) as connection:
            await connection.init(SIGNER, INIT)
    finally:
        agent.stop()


async def test_nats_is_reached_at_an_ipv6_address(tmp_path):
    [port] = free_ports(1)
    with NatsServer(tmp_path, f'listen: "[::1]:{port}"\nauthorization {{user: me, password: mine}}'):
        await eventually(lambda: "Server is ready" in (tmp_path / "log").read_text())
        bus = await Bus(f"nats://me:mine@[::1]:{port}").connect("test")
        assert bus.connected
        await bus.close()

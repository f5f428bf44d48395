"""The agent's tunnels, on a bare agent whose own address is 127.0.0.1."""

import asyncio
import socket
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from sandfleet.egress.pod import PROXY_PORT
from sandfleet.envd import pod, tunnel
from sandfleet.envd.identity import Identity
from sandfleet.envd.signing import SIGNATURE_HEADER
from sandfleet.gateway import dialing
from sandfleet.gateway.address import Refusal
from sandfleet.messages.internal import Route
from sandfleet.resources.keys.signing import Keyring
from tests.support.agents import (
    HOST,
    INIT,
    KEYS,
    POD_UID,
    SIGNER,
    TOKEN,
    initialised_agent,
    running_agent,
    standstill,
)
from tests.support.waiting import eventually_equal


@pytest.fixture(scope="module")
def agent(tmp_path_factory):
    with initialised_agent(tmp_path_factory.mktemp("agent")) as running:
        yield running


@asynccontextmanager
async def echoing(host=HOST, port=0):
    async def echo(reader, writer):
        try:
            while data := await reader.read(1 << 16):
                writer.write(data)
                await writer.drain()
        except ConnectionError:
            pass
        finally:
            writer.close()

    async with await asyncio.start_server(echo, host, port, backlog=1024) as server:
        yield server.sockets[0].getsockname()[1]


async def identity_of(agent):
    async with agent.connect() as connection:
        return connection.identity


async def proof_for(agent):
    return f"{tunnel.PROOF_HEADER}: other,{tunnel.proof(TOKEN, await identity_of(agent))}"


@asynccontextmanager
async def opened(agent, query, credential):
    """Yields the status, and the two halves of the connection."""
    reader, writer = await asyncio.open_connection(HOST, agent.port)
    try:
        upgrade = f"Connection: Upgrade\r\nUpgrade: {tunnel.PROTOCOL}"
        writer.write(f"GET /tunnel?{query} HTTP/1.1\r\nHost: a\r\n{upgrade}\r\n{credential}\r\n\r\n".encode())
        yield int((await reader.readuntil(b"\r\n\r\n")).split()[1]), reader, writer
    finally:
        writer.transport.abort()


async def status_of(agent, query, credential):
    async with opened(agent, query, credential) as (status, _, _):
        return status


async def test_a_tunnel_takes_only_a_credential_for_this_run_of_this_agent(agent):
    boot = (await identity_of(agent)).boot

    def ticket(path, pod_uid, for_boot):
        return f"{SIGNATURE_HEADER}: {SIGNER.sign(path, pod_uid, for_boot.encode())}"

    def proof(token, pod_uid, for_boot):
        return f"{tunnel.PROOF_HEADER}: {tunnel.proof(token, Identity(pod_uid, for_boot, True))}"

    credentials = {
        proof(TOKEN, POD_UID, boot): 101,
        ticket("/tunnel", POD_UID, boot): 101,
        "X-Nothing: é": 401,
        f"X-Access-Token: {TOKEN}": 401,
        proof("another token", POD_UID, boot): 401,
        proof(TOKEN, "another-pod", boot): 401,
        proof(TOKEN, POD_UID, "another boot"): 401,
        ticket("/init", POD_UID, boot): 401,
        ticket("/tunnel", "another-pod", boot): 401,
        ticket("/tunnel", POD_UID, "another boot"): 401,
    }
    async with echoing() as port:
        assert {each: await status_of(agent, f"port={port}", each) for each in credentials} == credentials


@pytest.mark.system
async def test_a_tunnel_leads_only_to_the_sandboxs_own_servers(agent, tmp_path):
    proof = await proof_for(agent)
    async with echoing("::1") as on_loopback, echoing("127.0.0.2") as of_a_kernel:
        expected = {
            f"port={on_loopback}&loopback=true": 101,
            f"port={on_loopback}": 502,
            f"port={of_a_kernel}&loopback=true&host=127.0.0.2": 502,
            f"port={agent.port}&loopback=true": 502,
            "port=65536": 400,
            "port=x": 400,
        }
        assert {query: await status_of(agent, query, proof) for query in expected} == expected

        with running_agent(tmp_path, **{pod.OWN_LOOPBACK_VARIABLE: "false"}) as on_a_node:
            await on_a_node.initialise()
            query = f"port={on_loopback}&loopback=true"
            assert await status_of(on_a_node, query, await proof_for(on_a_node)) == 502


async def test_g14_no_tunnel_leads_to_a_port_of_the_firewall(agent, tmp_path):
    query = f"port={PROXY_PORT}"
    with initialised_agent(tmp_path, **{pod.TRUST_DIRECTORY_VARIABLE: str(tmp_path)}) as beside_one:
        async with echoing(port=PROXY_PORT):
            statuses = [await status_of(each, query, await proof_for(each)) for each in (agent, beside_one)]
    assert statuses == [101, 502]


async def test_a_tunnel_holds_back_a_sender_until_its_peer_reads(agent):
    before, size = agent.peak_mebibytes(), 64 << 20
    async with (
        echoing() as port,
        opened(agent, f"port={port}", await proof_for(agent)) as (_, reader, writer),
    ):
        writer.write(bytes(size))
        await standstill(writer.transport.get_write_buffer_size)
        while size:
            size -= len(await reader.readexactly(1 << 20))
    assert agent.peak_mebibytes() - before < 8


@pytest.mark.system
async def test_viewers_at_their_limit_leave_the_owner_tunnels_and_commands(agent):
    proof, files = await proof_for(agent), agent.open_files()
    async with echoing() as port, AsyncExitStack() as viewers:
        statuses = [
            (await viewers.enter_async_context(opened(agent, f"port={port}&viewer=true", proof)))[0]
            for _ in range(513)
        ]
        assert (statuses[0], statuses[-1]) == (101, 429)
        assert await status_of(agent, f"port={port}", proof) == 101
        assert (await agent.sdk().commands.run("echo here")).stdout == "here\n"
        await viewers.aclose()
        await eventually_equal(lambda: status_of(agent, f"port={port}&viewer=true", proof), 101)
    await eventually_equal(lambda: agent.open_files() <= files + 2, True)


@pytest.mark.system
async def test_on_a_cluster_only_loopback_is_reached_through_the_tunnel(tmp_path, monkeypatch):
    keys, route = Keyring(KEYS), Route(id="box", state="running", ip=HOST, pod_uid=POD_UID, agent=True)
    assert dialing.has_own_address(route.model_copy(update={"ip": "10.1.2.3"}))
    assert not dialing.has_own_address(route)
    monkeypatch.setattr(dialing, "has_own_address", lambda _: True)

    async def dialed(port, loopback):
        found = await dialing.Dialer(keys, None, None).dial(
            dialing.Destination(route, port, loopback=loopback)
        )
        with found.connection:
            return found.connection.getpeername()[1], found.on_loopback

    with running_agent(tmp_path) as agent:
        monkeypatch.setattr(dialing, "AGENT_PORT", agent.port)
        async with agent.connect() as connection:
            await connection.init(SIGNER, INIT | {"accessToken": keys.token("box", "k1")})
        async with echoing() as on_the_pod, echoing("::1") as on_loopback:
            assert await dialed(on_the_pod, loopback=True) == (on_the_pod, False)
            assert await dialed(on_loopback, loopback=True) == (agent.port, True)
            with pytest.raises(dialing.PortClosed):
                await dialed(on_loopback, loopback=False)


@pytest.mark.system
@pytest.mark.parametrize("has_agent", [False, True])
async def test_a_pod_on_the_machines_network_leads_to_no_server_on_all_addresses(
    has_agent, tmp_path, monkeypatch
):
    keys, route = Keyring(KEYS), Route(id="box", state="running", ip=HOST, pod_uid=POD_UID, agent=has_agent)
    async with AsyncExitStack() as stack:
        if has_agent:
            agent = stack.enter_context(running_agent(tmp_path, **{pod.OWN_LOOPBACK_VARIABLE: "false"}))
            monkeypatch.setattr(dialing, "AGENT_PORT", agent.port)
            async with agent.connect() as connection:
                await connection.init(SIGNER, INIT | {"accessToken": keys.token("box", "k1")})
        dial = dialing.Dialer(keys, None, None).dial
        (
            await dial(dialing.Destination(route, await stack.enter_async_context(echoing())))
        ).connection.close()

        for family in (socket.AF_INET, socket.AF_INET6):
            machines = stack.enter_context(socket.socket(family))
            machines.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
            machines.bind(("", 0))
            machines.listen()
            with pytest.raises(Refusal, match=r"must listen on \$POD_IP"):
                await dial(dialing.Destination(route, machines.getsockname()[1]))

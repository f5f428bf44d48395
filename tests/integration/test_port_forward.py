"""Any TCP through the gateway, by the clients and by the command."""

import asyncio
import hashlib
import shlex
import socket

import pytest

from sandfleet.client import Client, SandfleetError
from tests.support.agent_pools import agent_spec, claim
from tests.support.waiting import eventually, eventually_equal

# Speaks first, and answers only once its caller has closed its sending half.
SERVER = """
import hashlib, socketserver
class Digest(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"hello\\n")
        self.wfile.write(hashlib.sha256(self.rfile.read()).digest() * (1 << 17))
socketserver.ThreadingTCPServer.allow_reuse_address = True
socketserver.ThreadingTCPServer(("127.0.0.1", 18720), Digest).serve_forever()
"""
DATA = bytes(range(256)) * (1 << 14)


def exchange(port):
    with socket.create_connection(("127.0.0.1", port), 60) as connection, connection.makefile("rb") as file:
        assert file.readline() == b"hello\n"
        connection.sendall(DATA)
        connection.shutdown(socket.SHUT_WR)
        return file.read() == hashlib.sha256(DATA).digest() * (1 << 17)


@pytest.fixture
async def sandbox(live_world):
    await live_world.apply_pool(0, **agent_spec())
    sandbox = await claim(live_world, expose_localhost_ports=False)
    await sandbox.run(f"python3 -c {shlex.quote(SERVER)} >/dev/null 2>&1 &")
    await sandbox.run("until (: </dev/tcp/127.0.0.1/18720) 2>/dev/null; do sleep 0.1; done")
    return sandbox


@pytest.mark.system
async def test_both_clients_forward_a_port_with_half_closes_and_report_a_closed_one(live_world, sandbox):
    errors = []
    async with sandbox.forward_port(18720, on_error=errors.append) as forward:
        assert all(await asyncio.gather(*(asyncio.to_thread(exchange, forward.local_port) for _ in range(3))))
        await eventually_equal(lambda: live_world.metric("gateway", "sandfleet_gateway_open_requests"), 0)
        with pytest.raises(SandfleetError, match=r"cannot listen.*in use"):
            async with sandbox.forward_port(18720, local_port=forward.local_port):
                pass
    assert (forward.address, errors) == ("127.0.0.1", [])

    def blocking():
        with Client(live_world.stack.nats_url, owner=live_world.owner) as client:
            own = client.get(sandbox.id)
            with own.forward_port(18720) as served, own.forward_port(18721, on_error=errors.append) as closed:
                assert exchange(served.local_port)
                with pytest.raises(ConnectionResetError):
                    exchange(closed.local_port)

    await asyncio.to_thread(blocking)
    assert [error.message for error in errors] == ["the port is not open: 18721"]


@pytest.mark.system
async def test_the_command_forwards_until_the_sandbox_ends(live_world, sandbox):
    command = ("sandfleet", "port-forward", "--owner", live_world.owner, sandbox.id)
    assert "must be REMOTE or LOCAL:REMOTE" in await live_world.run(*command, "80:70000", expect=2)

    process = await live_world.spawn(*command, ":18720")
    address = (await process.stdout.readline()).split()[1].decode()
    assert await asyncio.to_thread(exchange, int(address.removeprefix("127.0.0.1:")))
    await sandbox.release()
    await eventually(lambda: process.returncode == 1)
    assert b"has ended" in await process.stderr.read()

"""The tunnel for exec, attach and port-forward, between sockets of the test's own."""

import asyncio
import contextlib
import dataclasses
import socket
import ssl

import pytest
from aiohttp import web
from multidict import CIMultiDict

from sandfleet.bounded.http import Limits, Runner
from sandfleet.kube.credentials import Credentials, load_credentials
from sandfleet.kube.refusals import Refusal
from sandfleet.runtime.http.tunnel import offering, splice
from sandfleet.runtime.http.upstream import Outgoing
from tests.support.intermediaries import ForwardProxy

SWITCHED = b"HTTP/1.1 101 Switching Protocols\r\n\r\n"


async def test_an_offer_reaches_an_api_server_through_a_proxy_with_a_password(world):
    direct = await load_credentials(str(world.stack.kubeconfig), None)
    outgoing = Outgoing("POST", f"/api/v1/namespaces/{world.namespace}/pods/absent/exec", CIMultiDict())
    async with ForwardProxy() as proxy:
        async with offering("SPDY/3.1", outgoing, dataclasses.replace(direct, proxy=proxy.url)) as answer:
            assert (answer.status, b"not found" in await answer.refusal_body()) == (404, True)
        assert proxy.asked_for == [direct.server.removeprefix("https://")]

        for change, said in (
            ({"proxy": proxy.url.replace("hunter2", "hunter3")}, "it answers 407"),
            ({"proxy": proxy.url, "server_name": "other.test"}, "CERTIFICATE_VERIFY_FAILED"),
        ):
            with pytest.raises(Refusal, match=said) as refused:
                async with offering("SPDY/3.1", outgoing, dataclasses.replace(direct, **change)):
                    pass
            assert "hunter" not in str(refused.value)


@contextlib.asynccontextmanager
async def spliced_to(serve, idle_seconds):
    """A caller's socket with a small window, after the upgrade."""

    async def switch(reader, writer):
        with contextlib.closing(writer):
            await reader.readuntil(b"\r\n\r\n")
            writer.write(SWITCHED)
            await serve(reader, writer)

    async def handle(request):
        async with offering("SPDY/3.1", Outgoing("GET", "/", CIMultiDict()), credentials) as answer:
            return await splice(request, answer, idle_seconds)

    loop, runner = asyncio.get_running_loop(), Runner(handle, Limits(connections=8), drain_seconds=0)
    async with await asyncio.start_server(switch, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        credentials = Credentials(server=url, tls=ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), authorization=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        with socket.socket() as caller:
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            caller.setblocking(False)
            await loop.sock_connect(caller, runner.addresses[0])
            await loop.sock_sendall(caller, b"GET / HTTP/1.1\r\nHost: a\r\n\r\n")
            assert await loop.sock_recv(caller, len(SWITCHED)) == SWITCHED
            yield caller
        await runner.cleanup()


async def test_a_slow_caller_that_pings_gets_all_that_a_finished_server_sent():
    loop, data, received, is_over = asyncio.get_running_loop(), bytes(30_000), b"", asyncio.Event()

    async def send_and_finish(reader, writer):
        writer.write(data)
        writer.write_eof()
        is_over.set()
        await reader.read()

    async with spliced_to(send_and_finish, 60) as caller:
        await is_over.wait()
        while len(received) < len(data):
            await loop.sock_sendall(caller, b"ping")
            received += await loop.sock_recv(caller, 1000)
            for _ in range(10):  # The tunnel's turns.
                await asyncio.sleep(0)
        assert received == data


async def test_a_silent_tunnel_is_closed():
    async with spliced_to(lambda reader, _: reader.read(), 0.05) as caller:
        assert await asyncio.get_running_loop().sock_recv(caller, 1) == b""

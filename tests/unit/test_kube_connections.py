"""The kept connections to an API server, against a server that answers as each test says."""

import asyncio
import contextlib
import socket
import ssl

import aiohttp
import pytest

from sandfleet.kube import Kube, NotServed, Unavailable
from sandfleet.kube.credentials import Credentials

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 7\r\n\r\n" + b'{"n":1}'
CHUNKED = b'HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n3\r\n{"n\r\n4\r\n":1}\r\n0\r\n\r\n'
HANG_UP, SILENCE = b"", None


@contextlib.asynccontextmanager
async def answering(*answers, token="secret"):
    """Yields a client, and each request's head with the number of its connection."""
    script, requests, writers = iter(answers), [], []

    async def serve(reader, writer):
        writers.append(writer)
        with contextlib.suppress(asyncio.IncompleteReadError, ConnectionError), contextlib.closing(writer):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                requests.append((writers.index(writer), head))
                if (answer := next(script)) is not SILENCE:
                    writer.write(answer)
                    if answer == HANG_UP or b"Connection: close" in answer:
                        return

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/prefix"
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        async with Kube(Credentials(server=url, tls=tls, authorization=token), None, "test") as kube:
            yield kube, requests
        await asyncio.gather(*(writer.wait_closed() for writer in writers), return_exceptions=True)


async def test_answers_in_each_framing_are_read_and_a_connection_is_kept_until_one_ends_it():
    until_closed = b'HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{"n":1}'
    missing = b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n"
    answers = OK, CHUNKED, b"HTTP/1.1 103 Early Hints\r\n\r\n" + OK, until_closed, missing
    async with answering(*answers) as (kube, requests):
        assert [await kube.call("POST", "/a", query={"b": "c d"}) for _ in range(4)] == [{"n": 1}] * 4
        with pytest.raises(NotServed):
            await kube.call("GET", "/a")
    assert [number for number, _ in requests] == [0, 0, 0, 0, 1]
    assert requests[0][1].startswith(b"POST /prefix/a?b=c+d HTTP/1.1\r\n")
    assert b"\r\nAuthorization: secret\r\n" in requests[0][1]


async def test_only_an_idempotent_call_is_repeated_when_a_kept_connection_breaks():
    async with answering(OK, HANG_UP, OK, HANG_UP) as (kube, requests):
        await kube.call("GET", "/first")
        assert await kube.call("GET", "/second") == {"n": 1}
        with pytest.raises(Unavailable, match="disconnected"):
            await kube.call("POST", "/third")
    assert [head.split()[1][8:] for _, head in requests] == [b"first", b"second", b"second", b"third"]


async def test_a_call_never_gets_the_answer_of_another():
    async with answering(SILENCE, OK + OK.replace(b":1", b":2"), OK) as (kube, requests):
        abandoned = asyncio.create_task(kube.call("POST", "/a"))
        while not requests:
            await asyncio.sleep(0)
        abandoned.cancel()
        assert [await kube.call("POST", "/a") for _ in range(2)] == [{"n": 1}] * 2
    assert [number for number, _ in requests] == [0, 1, 2]


async def test_a_call_without_an_answer_ends_at_its_timeout_or_when_the_client_closes():
    briefly = aiohttp.ClientTimeout(total=0.05)
    async with answering(SILENCE, OK, SILENCE) as (kube, requests):
        silent = asyncio.create_task(kube.call("GET", "/a"))
        while not requests:
            await asyncio.sleep(0)
        await kube.call("GET", "/a")
        with pytest.raises(Unavailable, match="no answer in time"):
            await kube.call("GET", "/a", timeout=briefly)
        await kube.close()
        with pytest.raises(Unavailable):
            await silent


async def test_g10_calls_share_one_lookup_however_long_it_takes_and_only_a_failed_one_is_repeated(
    monkeypatch,
):
    loop, lookups, may_end = asyncio.get_running_loop(), [], asyncio.Event()
    look_up = loop.getaddrinfo

    async def look_up_slowly(*address, **options):
        lookups.append(address)
        if len(lookups) == 1:
            raise socket.gaierror("no name server answers")
        await may_end.wait()
        return await look_up(*address, **options)

    async with answering(*[OK.replace(b"OK", b"OK\r\nConnection: close")] * 3) as (kube, _):
        monkeypatch.setattr(loop, "getaddrinfo", look_up_slowly)
        for why in ("no name server answers", "no answer in time", "no answer in time"):
            with pytest.raises(Unavailable, match=why):
                await kube.call("GET", "/a", timeout=aiohttp.ClientTimeout(total=0.05 if lookups else 10))
        may_end.set()
        assert await asyncio.gather(kube.call("GET", "/a"), kube.call("GET", "/a")) == [{"n": 1}] * 2
        assert await kube.call("GET", "/a") == {"n": 1}
    assert len(lookups) == 2


@pytest.mark.parametrize(
    "answer",
    [
        b"SSH-2.0\r\n",
        b'HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 9\r\n\r\n{"n":1}',
        b"HTTP/1.1 200 OK\r\nLong: " + b"x" * (2 << 20),
        b"HTTP/1.1 200 OK\r\nContent-Length: 13\r\n\r\n<html></html>",
    ],
    ids=["another protocol", "cut short", "endless header", "a web page"],
)
async def test_a_broken_answer_is_no_answer(answer):
    async with answering(answer) as (kube, _):
        with pytest.raises(Unavailable):
            await kube.call("POST", "/a")


@pytest.mark.parametrize(("path", "token"), [("/a HTTP/1.1\r\nB: c", "secret"), ("/a", "secret\r\nB: c")])
async def test_text_cannot_add_a_header(path, token):
    async with answering(token=token) as (kube, requests):
        with pytest.raises(Unavailable, match="character") as refusal:
            await kube.call("GET", path)
    assert not requests and "secret" not in str(refusal.value)

"""The limits of every HTTP server of ours, and the removal of folders."""

import contextlib

import pytest
from aiohttp import web

from sandfleet.bounded.http import Limits, Runner
from sandfleet.bounded.trees import remove_tree
from tests.support.bad_input import head, raw_connection, until_closed


@pytest.fixture
async def serve():
    """Gives a function that opens connections. /slow sends a line, and ends when its body does."""

    async def handle(request):
        if request.path != "/slow":
            return web.Response(status=204)
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b"begun")
        await response.write(await request.read())
        return response

    async def start(**limits):
        runner = Runner(handle, Limits(**{"connections": 100, **limits}), drain_seconds=0.1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return lambda: stack.enter_async_context(raw_connection(f"http://127.0.0.1:{runner.addresses[0][1]}"))

    async with contextlib.AsyncExitStack() as stack:
        yield start


async def is_served(connection):
    reader, writer = connection
    writer.write(head("GET", "/"))
    return b" 204 " in await reader.readuntil(b"\r\n\r\n")


async def made_busy(connection):
    reader, writer = connection
    writer.write(head("POST", "/slow", Content_Length=3))
    await reader.readuntil(b"begun")
    return connection


async def finish(connection):
    reader, writer = connection
    writer.write(b"end")
    await reader.readuntil(b"end")


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\nHost"])
async def test_a_connection_that_brings_no_request_is_closed(serve, sent):
    reader, writer = await (await serve(first_request_seconds=0.05))()
    writer.write(sent)
    assert await until_closed(reader) == b""


async def test_an_idle_connection_is_closed_and_a_busy_one_is_not(serve):
    connect = await serve(idle_seconds=0.05)
    busy, idle = await made_busy(await connect()), await connect()
    assert await is_served(idle)
    await until_closed(idle[0])
    await finish(busy)


async def test_a_full_server_closes_the_longest_idle_connection_and_never_a_busy_one(serve):
    connect = await serve(connections=3)
    busy, older, newer = await made_busy(await connect()), await connect(), await connect()
    assert await is_served(older) and await is_served(newer)

    last = await made_busy(await connect())
    await until_closed(older[0])
    await made_busy(newer)
    assert await until_closed((await connect())[0]) == b""
    for connection in (busy, newer, last):
        await finish(connection)


async def test_unfinished_headers_share_a_limit_past_which_the_largest_goes(serve):
    connect = await serve(unfinished_bytes=50_000)
    large, small = await connect(), await connect()
    for connection, size in ((large, 40_000), (small, 20_000)):
        assert await is_served(connection)
        connection[1].write(head("GET", "/", Padding="x" * size)[:-2])

    await until_closed(large[0])
    small[1].write(b"\r\n")
    assert b" 204 " in await small[0].readline()


def test_a_removal_follows_no_link_and_can_open_up_folders(tmp_path):
    for folder in ("kept", "gone/a/closed", "gone/b"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "file").touch()
    (tmp_path / "gone/a/link").symlink_to(tmp_path / "kept")
    (tmp_path / "gone/a/closed").chmod(0)

    remove_tree(tmp_path / "gone", force=True)

    assert {path.name for path in tmp_path.rglob("*")} == {"kept", "file"}

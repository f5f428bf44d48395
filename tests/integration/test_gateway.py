"""Routes, and traffic to sandboxes' own processes."""

import asyncio
import gzip
import hashlib
import io
import json
from pathlib import Path

import aiohttp
import pytest
from yarl import URL

from sandfleet.bus.streams import last_message
from sandfleet.resources.names import SANDBOX_SETS
from tests.support.bad_input import raw_connection
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import SERVING


@pytest.fixture
def world(live_world):
    return live_world


@pytest.fixture
async def sandbox(world):
    await world.apply_pool(0, template=SERVING)
    return await world.client.claim("pool", namespace=world.namespace, create_on_no_stock=True)


async def refusal(world, url, headers):
    async with world.http.get(url, headers=headers) as response:
        body = await response.json()
        assert body["code"] == response.status
        return response.status, body["message"]


@pytest.mark.system
async def test_a_request_sent_the_instant_a_claim_returns_succeeds(world):
    await world.apply_pool(2, template=SERVING)

    async def claim_and_fetch(**options):
        async with world.client.claim("pool", namespace=world.namespace, **options) as sandbox:
            assert await world.fetch(sandbox) == (200, sandbox.ip)

    await asyncio.gather(*(claim_and_fetch() for _ in range(5)), claim_and_fetch(create_on_no_stock=True))
    await world.full_pool(2, template=SERVING)  # The claimer must have heard of them too.
    await world.stop("watcher")
    await world.stop("route-keeper")
    await claim_and_fetch()


async def test_the_three_address_forms_reach_the_sandbox_with_the_path_as_sent(world, sandbox):
    gateway, target = world.stack.gateway_url(), "//a%2Fb/../sandboxes/x/1/?q=%20&q=+"
    forms = [
        (f"{sandbox.url}/8000{target}", {}),
        (gateway + target, {"Host": f"8000-{sandbox.id}.example.test"}),
        (gateway + target, {"E2b-Sandbox-Id": sandbox.id, "E2b-Sandbox-Port": "8000"}),
    ]
    for url, headers in forms:
        headers = headers | sandbox.headers | {"X-Mine": "kept", "Connection": "X-Hop", "X-Hop": "dropped"}
        async with world.http.put(URL(url, encoded=True), headers=headers, data=b"abc") as response:
            seen = await response.json()
        assert (seen["ip"], seen["method"], seen["target"], seen["size"]) == (sandbox.ip, "PUT", target, 3)
        assert seen["headers"]["X-Mine"] == "kept"
        assert not {"X-Access-Token", "X-Hop", "E2b-Sandbox-Id"} & seen["headers"].keys()
        assert response.headers.getall("Set-Cookie") == ["a=1", "b=2"]


async def test_only_its_own_token_opens_a_sandbox_and_only_while_it_lasts(world, sandbox):
    other = await world.client.claim("pool", namespace=world.namespace, create_on_no_stock=True)
    url = sandbox.url_for(8000)

    for token in ("", other.token, other.token.replace(other.id, sandbox.id), sandbox.token[:-1], "é.k1.é"):
        assert (await refusal(world, url, {"X-Access-Token": token}))[0] == 401
    assert (await refusal(world, f"{sandbox.url}/99999/", sandbox.headers))[0] == 400
    assert (await refusal(world, world.stack.gateway_url(), sandbox.headers))[0] == 400
    assert await refusal(world, sandbox.url_for(8001), sandbox.headers) == (
        502,
        f"sandbox {sandbox.id} runs, but the port is not open: 8001",
    )

    await sandbox.release()
    ended = (502, f"sandbox {sandbox.id} was not found: it has ended")
    await eventually_equal(lambda: world.fetch(sandbox), (502, None))
    await eventually_equal(lambda: refusal(world, url, sandbox.headers), ended)


@pytest.mark.system
async def test_bodies_stream_both_ways_in_bounded_memory(world, sandbox):
    def peak_megabytes():
        status = Path(f"/proc/{world.stack.pid('gateway')}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    async def upload():
        for _ in range(256):
            yield bytes(1 << 20)

    before = peak_megabytes()
    async with world.http.post(
        sandbox.url_for(8000), headers=sandbox.headers, data=upload(), expect100=True
    ) as response:
        assert (await response.json())["size"] == 256 << 20
    async with world.http.get(
        sandbox.url_for(8000, "/download?megabytes=256"), headers=sandbox.headers
    ) as response:
        assert sum([len(chunk) async for chunk in response.content.iter_any()]) == 256 << 20
    assert peak_megabytes() - before < 32

    async with world.http.get(sandbox.url_for(8000, "/stream"), headers=sandbox.headers) as response:
        assert await response.content.readline() == b"first\n"
        await world.fetch(sandbox, "/proceed")
        assert await response.content.read() == b"second\n"


async def test_encodings_redirects_and_broken_bodies_pass_as_they_are(world, sandbox):
    packed, options = (
        gzip.compress(b"packed", mtime=0),
        {"headers": sandbox.headers, "allow_redirects": False},
    )
    async with world.http.get(sandbox.url_for(8000, "/gzip"), auto_decompress=False, **options) as response:
        assert await response.read() == packed
    async with world.http.post(
        sandbox.url_for(8000), data=packed, headers=sandbox.headers | {"Content-Encoding": "gzip"}
    ) as response:
        assert (await response.json())["sha256"] == hashlib.sha256(packed).hexdigest()
    async with world.http.head(sandbox.url_for(8000, "/gzip"), **options) as response:
        assert response.content_length == len(packed)
    async with world.http.get(sandbox.url_for(8000, "/redirect?to=/elsewhere"), **options) as response:
        assert (response.status, response.headers["Location"]) == (302, "/elsewhere")
    async with world.http.get(sandbox.url_for(8000, "/broken"), **options) as response:
        with pytest.raises(aiohttp.ClientPayloadError):
            await response.read()


async def test_a_header_arrives_whole_or_is_refused_by_name(world, sandbox):
    async def send(value, path=b""):
        async with raw_connection(sandbox.url) as (reader, writer):
            target = f"{URL(sandbox.url).path}/8000/".encode() + path
            lines = b"GET %s HTTP/1.0\r\nX-Access-Token: %s\r\nX-Name: %s\r\n\r\n"
            writer.write(lines % (target, sandbox.token.encode(), value))
            head, _, body = (await reader.read()).partition(b"\r\n\r\n")
            return int(head.split()[1]), json.loads(body)

    assert (await send("café".encode()))[1]["headers"]["X-Name"] == "café"
    for expected, (status, body) in ((400, await send(b"caf\xe9")), (502, await send(b"a", b"latin-1"))):
        assert status == expected and "X-Name has bytes that are not UTF-8" in body["message"]


async def test_websockets_carry_messages_pings_protocols_and_close_codes(world, sandbox):
    options = {
        "headers": sandbox.headers,
        "protocols": ["other", "chat"],
        "autoping": False,
        "max_msg_size": 0,
    }
    async with world.http.ws_connect(sandbox.url_for(8000, "/ws"), **options) as socket:
        assert socket.protocol == "chat"
        await socket.send_str("héllo")
        assert await socket.receive_str() == "héllo"
        await socket.send_bytes(bytes(8 << 20))
        assert await socket.receive_bytes() == bytes(8 << 20)
        await socket.ping(b"there?")
        assert (await socket.receive())[:2] == (aiohttp.WSMsgType.PONG, b"there?")
        await socket.send_str("bye")
        assert (await socket.receive())[1:] == (4001, "as asked")

    for path, headers, status in [("/ws", {}, 401), ("/redirect?to=/ws", sandbox.headers, 502)]:
        with pytest.raises(aiohttp.WSServerHandshakeError) as refused:
            await world.http.ws_connect(sandbox.url_for(8000, path), headers=headers)
        assert refused.value.status == status
    await eventually_equal(lambda: world.metric("gateway", "sandfleet_gateway_open_requests"), 0)


@pytest.mark.system
async def test_one_sandbox_cannot_take_all_of_a_gateways_connections(world, sandbox):
    await world.restart("gateway", max_open_per_sandbox=1)
    async with world.http.get(sandbox.url_for(8000, "/stream"), headers=sandbox.headers):
        assert await world.fetch(sandbox) == (429, None)
    await eventually_equal(lambda: world.fetch(sandbox), (200, sandbox.ip))


@pytest.mark.system
async def test_routes_outlive_their_pool_and_are_repaired_in_both_directions(world, sandbox):
    await world.delete(SANDBOX_SETS, "pool")
    await world.restart("route-keeper", repair_seconds=1)

    async def route(sandbox_id):
        stored = await last_message(world.bus, "SANDFLEET_ROUTES", f"sandfleet.internal.routes.{sandbox_id}")
        return stored and json.loads(stored.body)

    # A route is not written again for a new version alone, but a repair writes the present one.
    version = int((await world.sandbox(sandbox.name))["metadata"]["resourceVersion"])
    right = await eventually(lambda: route(sandbox.id)) | {"version": version}
    for wrong in (
        right | {"ip": "127.0.0.1", "version": 10**12},
        right | {"owner": "mallory"},
        right | {"id": "orphan"},
    ):
        await world.bus.publish_acked(f"sandfleet.internal.routes.{wrong['id']}", json.dumps(wrong).encode())
        await eventually_equal(lambda: route(sandbox.id), right)
    await eventually(lambda: _has_ended(route("orphan")))
    await world.bus.jetstream_request(
        "$JS.API.STREAM.PURGE.SANDFLEET_ROUTES",
        json.dumps({"filter": f"sandfleet.internal.routes.{sandbox.id}"}).encode(),
    )

    await eventually_equal(lambda: route(sandbox.id), right)
    assert await world.fetch(sandbox) == (200, sandbox.ip)


async def _has_ended(route):
    return (await route)["state"] == "ended"


async def test_an_early_refusal_a_large_header_and_an_old_client_get_through(world, sandbox):
    for _ in range(5):
        upload = {"headers": sandbox.headers, "data": io.BytesIO(bytes(8 << 20)), "expect100": True}
        async with world.http.put(sandbox.url_for(8000, "/refuse"), **upload) as response:
            assert response.status == 413
    upload["data"] = b"this"
    async with world.http.put(sandbox.url_for(8000, "/echo"), **upload) as response:
        assert await response.read() == b"got this"
    async with world.http.get(
        sandbox.url_for(8000), headers=sandbox.headers | {"X-Big": "x" * 20_000}
    ) as response:
        assert len((await response.json())["headers"]["X-Big"]) == 20_000

    url = URL(sandbox.url_for(8000, "/download?megabytes=1"))
    for odd_header, status, size in [("", b"200", 1 << 20), (f"Bad {sandbox.token}\r\n", b"400", 0)]:
        reader, writer = await asyncio.open_connection(url.host, url.port)
        headers = f"Connection: keep-alive\r\nX-Access-Token: {sandbox.token}\r\n{odd_header}"
        writer.write(f"GET {url.path_qs} HTTP/1.0\r\n{headers}\r\n".encode())
        answer = await asyncio.wait_for(reader.read(), 30)
        writer.close()
        assert (answer.split()[1], answer.count(0)) == (status, size)
    assert sandbox.token not in world.stack.log_path("gateway").read_text()

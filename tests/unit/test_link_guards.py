"""What a connector-server takes from a faulty connector or caller, and what a connector agrees to open."""

import asyncio
import base64
import contextlib
import ipaddress
import random
import re

import pytest
from hpack import Encoder
from hyperframe import frame

from sandfleet.connector.destinations import why_never
from sandfleet.connector.pods import sandbox_addresses
from sandfleet.connector_server.requests import Call, authorise
from sandfleet.link import framing, limits
from sandfleet.link.refusals import BadRequest, ConnectorError, Forbidden, NoLink, Unauthenticated
from sandfleet.link.targets import API_SERVER, API_SESSION, split_target
from sandfleet.link.tls import link_context
from sandfleet.resources.fleet.connector import CERTIFICATES_ANNOTATION, Credential, Enrolment, password_hash
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.names import SANDBOX_ID_LABEL
from sandfleet.resources.sandboxes.sandbox import controlled_by
from sandfleet.runtime.clusters.dialing import dial_through_connector, stream_tokens
from tests.support.links import KEYS, LOOPBACK, MAX_HANDSHAKES, MAX_LINKS, Hub, Peer, on_uvloop
from tests.support.waiting import eventually

GREETING = frame.SettingsFrame().serialize() + frame.PingFrame(opaque_data=bytes(8)).serialize()


def headers(stream, *fields):
    return frame.HeadersFrame(stream, Encoder().encode(fields), flags=["END_HEADERS"]).serialize()


async def raw_link(hub, credential):
    """A link of which the test writes the connector's frames."""
    context = link_context(
        credential.certificate, credential.key, [hub.credential.certificate], server_side=False
    )
    reader, writer = await asyncio.open_connection(LOOPBACK, hub.links.port, ssl=context)
    hub.callback(writer.close)
    writer.write(GREETING)
    return reader, writer


async def until_hung_up(reader):
    with contextlib.suppress(OSError):
        await reader.read()


OPENED = headers(1, (":status", "200"))
FAULTS = {
    "a stream of its own": (
        headers(2, (":method", "CONNECT"), (":authority", f"{LOOPBACK}:1")),
        "broke HTTP/2|tried to open a stream",
    ),
    "a push": (frame.PushPromiseFrame(1, 2, flags=["END_HEADERS"]).serialize(), "a frame of type 5"),
    "long headers": (frame.HeadersFrame(1, bytes(5000)).serialize(), "type 1 with 5000 bytes"),
    "headers that expand": (headers(1, (":status", "200"), *[("a", "b" * 500)] * 50), "broke HTTP/2"),
    "a huge frame": (b"\xff\xff\xff\0\0\0\0\0\1", "type 0 with 16777215 bytes"),
    "data beyond its window": (OPENED + frame.DataFrame(1, bytes(70_000)).serialize(), "broke HTTP/2"),
    "no status": (headers(1, (":status", "fine")), "without a status|broke HTTP/2"),
    "new settings": (frame.SettingsFrame().serialize(), "changed its settings"),
    "a flood of pings": (frame.PingFrame(opaque_data=bytes(8)).serialize() * 3000, "carry nothing"),
    "a flood of empty data": (OPENED + frame.DataFrame(1).serialize() * 3000, "carry nothing"),
}


@pytest.mark.parametrize("fault", FAULTS)
@on_uvloop
async def test_a_connector_that_breaks_a_rule_loses_its_link_and_harms_no_other_member(
    tmp_path, monkeypatch, fault
):
    monkeypatch.setattr(limits, "SPARE_FRAMES", 200)
    monkeypatch.setattr(limits, "SPARE_FRAMES_PER_SECOND", 5)
    frames, cause = FAULTS[fault]
    async with Hub() as hub:
        faulty = Credential.new()
        hub.enrol(edge=[hub.edge], faulty=[faulty])
        await hub.linked(tmp_path)
        caller, server = await hub.connect()
        reader, writer = await raw_link(hub, faulty)
        [link] = await eventually(lambda: hub.ready_links("faulty"))
        opening = hub.spawn(link.open(f"{LOOPBACK}:1"))
        await eventually(lambda: link.streams)
        writer.write(frames)
        assert re.search(cause, await link.closed)
        await until_hung_up(reader)
        with contextlib.suppress(NoLink):
            await opening
        assert not link.streams
        await caller.exchange(server)


@on_uvloop
async def test_a_connectors_reason_stays_text_and_its_links_are_limited():
    async with Hub() as hub:
        _, writer = await raw_link(hub, hub.edge)
        [link] = await eventually(hub.ready_links)
        asking = hub.spawn(hub.connect())
        await eventually(lambda: link.streams)
        writer.write(headers(1, (":status", "403"), ("sandfleet-reason", "no\x1b[2J é" + "o" * 900)))
        with pytest.raises(Forbidden, match=r"^no\?\[2J \?\?o{291}$"):
            await asking

        for _ in range(MAX_LINKS - 1):
            await raw_link(hub, hub.edge)
        await eventually(lambda: len(hub.ready_links()) == MAX_LINKS)
        reader, _ = await raw_link(hub, hub.edge)
        await until_hung_up(reader)
        assert len(hub.ready_links()) == MAX_LINKS


@on_uvloop
async def test_a_burst_of_small_frames_arrives_whole_and_the_link_reads_on():
    async with Hub() as hub:
        _, writer = await raw_link(hub, hub.edge)
        [link] = await eventually(hub.ready_links)
        asking = hub.spawn(dial_through_connector(hub.proxy, Keyring(KEYS), "edge", *hub.port.address))
        await eventually(lambda: link.streams)
        writer.write(OPENED)
        caller = Peer(hub.enter_context(await asking))
        pieces = [b"%04d" % number for number in range(5 * limits.FRAMES_PER_TURN)]
        for _ in range(2):
            writer.write(b"".join(frame.DataFrame(1, piece).serialize() for piece in pieces))
            assert await caller.receive(4 * len(pieces)) == b"".join(pieces)


@on_uvloop
async def test_silent_connections_make_way_at_both_ports(tmp_path, monkeypatch):
    monkeypatch.setattr("sandfleet.connector_server.members.HANDSHAKE_SECONDS", 600)
    monkeypatch.setattr("sandfleet.connector_server.requests.HEAD_SECONDS", 600)
    async with Hub() as hub:
        for listener in (hub.links, hub.calls):
            silent = [
                await asyncio.open_connection(LOOPBACK, listener.port) for _ in range(2 * MAX_HANDSHAKES)
            ]
            for reader, _ in silent[:MAX_HANDSHAKES]:
                await until_hung_up(reader)
            for reader, _ in silent[MAX_HANDSHAKES:]:
                assert not reader.at_eof()
            for _, writer in silent:
                hub.callback(writer.close)
        await hub.linked(tmp_path)
        caller, server = await hub.connect()
        await caller.exchange(server)


def test_frames_are_read_in_turns_however_the_bytes_are_cut():
    rng = random.Random(1)
    bodies = [rng.randbytes(rng.choice((0, 0, 1, 30, 200))) for _ in range(1000)]
    sent = (
        frame.DataFrame(1, body, flags=["END_STREAM"]).serialize() + frame.PingFrame().serialize()
        for body in bodies
    )
    data, reader, read, turns = (
        framing.PREFACE + b"".join(sent),
        framing.FrameReader(framing.PREFACE),
        [b""],
        [],
    )
    while data or reader.unread:
        size = rng.choice((1, 5, 9, 100, 10_000))
        buffer, data = bytearray(data[:size]), data[size:]
        reader.add_data(memoryview(buffer))
        for each in reader:
            if isinstance(each, frame.DataFrame):
                read[-1] += each.data
                read += [b""] * ("END_STREAM" in each.flags)
        turns.append(reader.frames)
        buffer[:] = bytes(len(buffer))  # As the next read would.
    assert read == [*bodies, b""]
    assert max(turns) == limits.FRAMES_PER_TURN


def test_windows_together_stay_within_the_budget_and_a_late_stream_still_gets_one():
    budget, windows = limits.Budget(), []
    for _ in range(limits.MAX_STREAMS):
        window = limits.FIRST_WINDOW
        while growth := budget.grow(window, 4 * window):
            window += growth
        windows.append(window)
    assert windows[0] > limits.MAX_WINDOW * 0.9
    assert windows[30] > 4 * limits.FIRST_WINDOW
    assert sum(window - limits.FIRST_WINDOW for window in windows) <= limits.WINDOW_BUDGET


@pytest.mark.parametrize(("megabits", "least", "most"), [(1, 0, 0.07), (10, 0.5, 0.7), (1000, 3.7, 4.2)])
def test_a_window_holds_no_more_than_half_a_second_of_a_slow_network(megabits, least, most):
    budget, pace, window, piece = limits.Budget(), limits.Pace(), limits.FIRST_WINDOW, 16_000
    for number in range(2000):
        pace.count(piece, number * piece * 8 / (megabits * 1e6))
        window += budget.grow(window, pace.recent_bytes)
    assert least < window / 1e6 < most


def call(target="10.0.0.1:80", *, proof=None, cluster="edge", method="CONNECT", after=""):
    proof = proof or f"Bearer {stream_tokens(Keyring(KEYS), 'edge', '10.0.0.1:80')[0]}"
    head = f"{method} {target} HTTP/1.1\r\nHost: x\r\nSandfleet-Cluster: {cluster}\r\n"
    enrolments = {
        name: Enrolment(carries_api, (), (password_hash(f"of-{name}"),))
        for name, carries_api in (("edge", True), ("other", True), ("direct", False))
    }
    keyring = Keyring(f"k2:{'y' * 32},{KEYS}")
    return authorise(f"{head}Proxy-Authorization: {proof}\r\n\r\n{after}".encode(), keyring, enrolments.get)


def basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def test_a_token_opens_one_target_and_a_password_one_api_server():
    assert call() == Call("edge", "10.0.0.1:80")
    assert call(proof=basic("other:of-other")) == Call("other", API_SERVER)
    assert call(proof=basic("other:of-other") + "\r\nSandfleet-Session: true") == Call("other", API_SESSION)
    for changes in (
        {"target": "10.0.0.1:81"},
        {"target": API_SERVER},
        {"cluster": "other"},
        *({"proof": each} for each in ("Bearer", "Bearer é", "Basic !", "Digest x")),
        *({"proof": basic(each)} for each in ("other:of-edge", "direct:of-direct", "nobody:", "edge")),
    ):
        with pytest.raises(Unauthenticated):
            call(**changes)
    for changes in ({"method": "GET"}, {"target": "a b"}, {"after": "early"}):
        with pytest.raises(BadRequest):
            call(**changes)


@pytest.mark.parametrize(
    "target",
    ["name:80", "10.0.0.1", "10.0.0.1:0", "10.0.0.1:65536", "010.0.0.1:80", "::1:80", "[fe80::1%lo]:80"],
)
def test_a_target_is_an_address_and_a_port(target):
    with pytest.raises(ConnectorError, match="is not an IP address and a port"):
        split_target(target)


def test_some_addresses_are_never_a_sandboxs():
    def why(address, on_loopback=False):
        return why_never(ipaddress.ip_address(address), on_loopback=on_loopback)

    assert why("169.254.1.1") == why("fe80::1", True) == "a link-local address"
    assert why("127.1.0.1") == why("::1") == "a loopback address"
    assert all(why(each, True) for each in ("0.0.0.0", "::", "224.0.0.1", "::ffff:10.0.0.1"))
    assert [why("10.0.0.1"), why("fd00::1"), why("127.1.0.1", True)] == [None] * 3


def test_only_a_living_pod_that_a_sandbox_controls_has_a_sandboxs_addresses():
    def addresses(**changes):
        pod = {
            "metadata": {
                "labels": {SANDBOX_ID_LABEL: "a"},
                "ownerReferences": controlled_by("Sandbox", "a", "1"),
            },
            "spec": {},
            "status": {"hostIP": "10.9.0.1", "podIPs": [{"ip": "10.0.0.1"}, {"ip": "fd00:0::1"}]},
        }
        return set(sandbox_addresses({part: pod[part] | changes.get(part, {}) for part in pod}))

    assert addresses() == {"10.0.0.1", "fd00::1"}
    for changes in (
        {"metadata": {"labels": {}}},
        {"metadata": {"ownerReferences": None}},
        {"metadata": {"ownerReferences": controlled_by("SandboxSet", "a", "1")}},
        {"spec": {"hostNetwork": True}},
        {"status": {"phase": "Failed"}},
        {"status": {"podIPs": [{"ip": "10.9.0.1"}]}},
    ):
        assert addresses(**changes) == set(), changes


def test_an_enrolment_is_read_back_without_what_is_no_certificate():
    enrolment = Enrolment(
        True, (Credential.new().certificate, Credential.new().certificate), (password_hash("a"),)
    )
    annotations = enrolment.annotations()
    annotations[CERTIFICATES_ANNOTATION] += "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----"
    assert Enrolment.read(annotations) == enrolment
    assert Enrolment.read({}) is None

"""Links between a connector and a connector-server, over real sockets and TLS."""

import asyncio
import contextlib
import random
import ssl
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from multidict import CIMultiDict

from sandfleet.connector import credentials
from sandfleet.connector_server import proxy
from sandfleet.kube import Kube
from sandfleet.kube.credentials import Credentials
from sandfleet.link import ends, limits, link
from sandfleet.link.refusals import Busy, NoLink, Unauthenticated
from sandfleet.messages.internal import LinkReport, ReportedLink
from sandfleet.resources.fleet.connector import Credential, api_proxy_url
from sandfleet.resources.keys.signing import Keyring
from sandfleet.runtime.clusters.dialing import dial_through_connector
from sandfleet.runtime.http import tunnel
from sandfleet.runtime.http.upstream import Outgoing, Upstream
from tests.support.links import KEYS, LOOPBACK, MAX_STREAMS, PASSWORD, Hub, Port, on_uvloop, write_credentials
from tests.support.proxy import Relay
from tests.support.waiting import eventually

LARGE = random.Random(1).randbytes(1 << 20) * 24


@pytest.fixture(autouse=True)
def quick_timers(monkeypatch):
    monkeypatch.setattr(proxy, "LINK_WAIT_SECONDS", 0.05)
    monkeypatch.setattr(credentials, "RELOAD_SECONDS", 0.02)


@contextlib.asynccontextmanager
async def linked_hub(directory, way):
    """With "forwarded", callers ask a replica that has no link."""
    async with Hub() as hub, Hub() as other:
        await hub.linked(directory)
        if way == "forwarded":
            links = [ReportedLink(cluster="edge", certificate=hub.edge.fingerprint)]
            report = LinkReport(instance="linked", address=hub.proxy, links=links)
            await other.replicas.receive(SimpleNamespace(data=report.encode()))
            hub.proxy = other.proxy
        yield hub


@pytest.mark.parametrize("way", ["direct", "forwarded"])
@on_uvloop
async def test_a_stream_carries_data_ends_and_resets_as_tcp_does(tmp_path, way):
    async with linked_hub(tmp_path, way) as hub:
        for order in (1, -1):
            first, second = (await hub.connect())[::order]
            for sender, receiver in ((first, second), (second, first)):  # The second sends after an end.
                received = asyncio.create_task(receiver.receive())
                await sender.send(LARGE)
                sender.end()
                assert await received == LARGE

            first, second = (await hub.connect())[::order]
            await first.send(b"last words")
            assert await second.receive(10) == b"last words"
            first.reset()
            with pytest.raises(ConnectionResetError):
                await second.receive()

        with Port() as closed:
            pass
        with pytest.raises(ConnectionRefusedError, match="nothing listens on"):
            await dial_through_connector(hub.proxy, Keyring(KEYS), "edge", *closed.address)
        member = hub.members.get("edge")
        await eventually(lambda: not member.open_streams and not member.links[0].streams)


@pytest.mark.parametrize("way", ["direct", "forwarded"])
@on_uvloop
async def test_a_stream_that_is_not_read_stalls_its_writer_and_no_other_stream(tmp_path, way):
    async with linked_hub(tmp_path, way) as hub:
        (caller, server), (other_caller, other_server) = await hub.connect(), await hub.connect()
        stalled = [asyncio.create_task(each.send(LARGE * 2)) for each in (caller, server)]
        for sender, receiver in ((other_caller, other_server), (other_server, other_caller)) * 2:
            _, received = await asyncio.gather(sender.send(LARGE), receiver.receive(len(LARGE)))
            assert received == LARGE
        assert not any(each.done() for each in stalled)
        for each in (caller, server):
            assert await each.receive(2 * len(LARGE)) == LARGE * 2


@on_uvloop
async def test_a_vanished_caller_frees_a_stream_that_is_stalled(tmp_path, monkeypatch):
    monkeypatch.setattr(link, "PING_TICKS", 1)
    async with Hub() as hub:
        await hub.linked(tmp_path)
        caller, _ = await hub.connect()
        caller.end()
        [stream] = hub.ready_links()[0].streams.values()
        await eventually(lambda: stream._has_sent_end)
        caller.reset()
        await eventually(lambda: not hub.members.get("edge").open_streams)


@on_uvloop
async def test_a_silently_cut_link_is_passed_over_given_up_at_both_ends_and_replaced(tmp_path, monkeypatch):
    for module in (link, ends):
        monkeypatch.setattr(module, "TICK_SECONDS", 0.1)
    async with Hub() as hub, Relay(f"tcp://{LOOPBACK}:{hub.links.port}") as relay:
        behind_relay = await hub.linked(tmp_path / "cut", port=urlsplit(relay.url).port)
        [cut] = hub.ready_links()
        caller, server = await hub.connect()
        await hub.linked(tmp_path / "whole")
        for _ in range(2):  # So that the next stream picks the link that is cut, which has fewer.
            await hub.connect()
        relay.requests_flow.clear()
        relay.replies_flow.clear()

        lucky, lucky_server = await hub.connect()
        await lucky.exchange(lucky_server)
        for each in (caller, server):
            with pytest.raises(ConnectionResetError):
                await each.receive()
        assert "silent" in cut.closed.result()
        assert "silent" in behind_relay.problem

        relay.requests_flow.set()
        relay.replies_flow.set()
        await eventually(lambda: len(hub.ready_links()) == 2)


@on_uvloop
async def test_only_listed_certificates_link_and_each_for_its_own_member(tmp_path):
    async with Hub() as hub:
        other, shared = Credential.new(), Credential.new()
        hub.enrol(edge=[hub.edge, shared], other=[other], third=[shared])
        for name, options, cause in (
            ("stranger", {"own": Credential.new()}, "does not list the certificate"),
            ("shared", {"own": shared}, "does not list the certificate"),
            ("misled", {"trusted": Credential.new()}, "not in ca.crt"),
        ):
            links = hub.connector(tmp_path / name, **options)
            await eventually(lambda: cause in links.problem)  # noqa: B023
        hub.connector(tmp_path / "other", own=other)
        await eventually(lambda: hub.ready_links("other"))
        with pytest.raises(NoLink, match="no connector of edge has a link"):
            await hub.connect()
        with pytest.raises(Unauthenticated, match="no signing key in common"):
            await dial_through_connector(hub.proxy, Keyring(f"k1:{'y' * 32}"), "other", *hub.port.address)


@on_uvloop
async def test_a_rotation_cuts_no_stream_and_a_revocation_cuts_all(tmp_path):
    async with Hub() as hub:
        await hub.linked(tmp_path)
        [old_link], new = hub.ready_links(), Credential.new()
        caller, server = await hub.connect()
        hub.enrol(edge=[hub.edge, new])
        write_credentials(tmp_path, new, hub.credential)
        await eventually(lambda: old_link.peer_drains)
        newer, newer_server = await hub.connect()
        assert len(old_link.streams) == 1
        await caller.exchange(server)
        for each in (caller, server):
            each.end()
        await old_link.closed

        hub.enrol(edge=[new])
        await newer.exchange(newer_server)
        hub.enrol(edge=[])
        for each in (newer, newer_server):
            with pytest.raises(ConnectionResetError):
                await each.receive()


@pytest.mark.parametrize("kind", ["log", "exec"])
@on_uvloop
async def test_a_drain_waits_for_a_session_and_for_no_other_call_to_the_api_server(tmp_path, kind):
    async with Hub() as hub:
        connector = await hub.linked(tmp_path)
        way = api_proxy_url(hub.proxy, "edge", PASSWORD)
        member = Credentials(
            server="https://api", tls=ssl.create_default_context(), authorization=None, proxy=way
        )
        upstream = Upstream(await hub.enter_async_context(Kube(member, None, "test")), 600)
        hub.push_async_callback(upstream.aclose)

        async def call(is_session):
            """It stays in its TLS handshake, which the server never answers."""
            outgoing = Outgoing("GET", "/", CIMultiDict(), is_session=is_session)
            calling = (
                upstream.send(outgoing) if kind == "log" else tunnel.offering("SPDY/3.1", outgoing, member)
            )
            hub.spawn(calling.__aenter__()).add_done_callback(
                lambda done: done.cancelled() or done.exception()
            )
            server = await hub.port.accept()
            assert await server.receive(1)
            return server

        [member_end] = connector._links
        await call(is_session=False)
        assert (hub.carrier.awaited_streams, member_end.holds_up_drain) == (0, False)
        session = await call(is_session=True)
        assert (hub.carrier.awaited_streams, member_end.holds_up_drain) == (1, True)
        session.reset()
        await connector.drain()
        await eventually(lambda: not hub.carrier.awaited_streams)


@on_uvloop
async def test_a_member_has_a_limited_number_of_streams_and_gets_its_windows_back(tmp_path):
    async with Hub() as hub:
        await hub.linked(tmp_path)
        pairs = [await hub.connect() for _ in range(MAX_STREAMS)]
        with pytest.raises(Busy, match=f"{MAX_STREAMS} connections to sandboxes in edge"):
            await hub.connect()
        member = hub.members.get("edge")
        for caller, server in pairs:
            await asyncio.gather(server.send(LARGE[: 1 << 20]), caller.receive(1 << 20))
        assert member.budget.window_bytes < limits.WINDOW_BUDGET
        for caller, _ in pairs:
            caller.reset()
        await eventually(lambda: not member.open_streams)
        assert member.budget.window_bytes == limits.WINDOW_BUDGET
        await hub.connect()

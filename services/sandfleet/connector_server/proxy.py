"""Carries each caller's connection into its member: over a link of this replica, or through another."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable, Iterator

from sandfleet.connector_server import metrics
from sandfleet.connector_server.members import LinkedMember, MemberLink, Members
from sandfleet.connector_server.replicas import Replicas
from sandfleet.connector_server.requests import Call, authorise, read_head, refusal_bytes
from sandfleet.connector_server.splice import splice
from sandfleet.link.refusals import Busy, ConnectorError, NoLink, Unreachable
from sandfleet.link.stream import Stream
from sandfleet.link.targets import API_SERVER, API_TARGETS
from sandfleet.resources.fleet.connector import Enrolment
from sandfleet.resources.keys.signing import Keyring
from sandfleet.runtime.clusters.dialing import ESTABLISHED, request_stream
from sandfleet.runtime.signals import KeyedEvents
from sandfleet.runtime.tasks import wait_for_event

MAX_UNAUTHENTICATED = 1024
MAX_STREAMS_PER_HOST = 1000
OPEN_SECONDS = 9
# Longer than a redial takes, and than the time between two reports of another replica.
LINK_WAIT_SECONDS = 1.5

_API_HOSTS = [target.rpartition(":")[0] for target in API_TARGETS]

Way = MemberLink | str
"""A link, or another replica's address."""


class Proxy:
    def __init__(self, keyring: Keyring, members: Members, replicas: Replicas, max_streams: int) -> None:
        self._keyring = keyring
        self._members = members
        self._replicas = replicas
        self._max_streams = max_streams
        self._waiters: KeyedEvents[None] = KeyedEvents()
        self.awaited_streams = 0
        """Those that a drain waits for."""
        for signal in (members.changed, replicas.changed):
            signal.connect(lambda: self._waiters.notify(None))

    async def serve(self, connection: socket.socket, authenticated: Callable[[], object]) -> None:
        with contextlib.ExitStack() as stack:
            unattached = stack.enter_context(contextlib.ExitStack())
            unattached.enter_context(connection)
            member = None
            try:
                call = authorise(await read_head(connection), self._keyring, self._enrolment_of)
                authenticated()
                if not (member := self._members.get(call.cluster)):
                    raise NoLink(f"{call.cluster} is not a member with a connector")
                stack.enter_context(self._counting(member, call))
                opened = await self._open(member, call)
                unattached.callback(opened.abort if isinstance(opened, Stream) else opened.close)
                connection.send(ESTABLISHED)
            except ConnectorError as error:
                kind = type(error).__name__
                (metrics.STREAMS.labels(member.name, kind) if member else metrics.REFUSED.labels(kind)).inc()
                with contextlib.suppress(OSError):
                    connection.send(refusal_bytes(error))
                return
            except OSError:  # The caller has left, or has said nothing.
                return
            unattached.pop_all()
            metrics.STREAMS.labels(member.name, "Opened" if isinstance(opened, Stream) else "Forwarded").inc()
            with contextlib.suppress(OSError):
                await (
                    opened.attach(connection) if isinstance(opened, Stream) else splice(connection, opened)
                )

    def _enrolment_of(self, cluster: str) -> Enrolment | None:
        member = self._members.get(cluster)
        return member.enrolment if member else None

    @contextlib.contextmanager
    def _counting(self, member: LinkedMember, call: Call) -> Iterator[None]:
        """Neither sandboxes nor sessions can crowd out the calls to the API server."""
        host, counts = call.target.rpartition(":")[0], member.open_streams
        to_sandbox, is_awaited = call.target not in API_TARGETS, call.target != API_SERVER
        if counts[host] >= MAX_STREAMS_PER_HOST:
            raise Busy(f"{MAX_STREAMS_PER_HOST} connections to {host} in {member.name} are open already")
        if to_sandbox and counts.total() - sum(counts[each] for each in _API_HOSTS) >= self._max_streams:
            raise Busy(f"{self._max_streams} connections to sandboxes in {member.name} are open already")
        counts[host] += 1
        self.awaited_streams += is_awaited
        try:
            yield
        finally:
            self.awaited_streams -= is_awaited
            counts[host] -= 1
            if not counts[host]:
                del counts[host]

    async def _open(self, member: LinkedMember, call: Call) -> Stream | socket.socket:
        """Nothing of the caller's has been sent yet, so each way can be tried in turn."""
        tried: set[Way] = set()
        failure: ConnectorError = NoLink(f"no connector of {member.name} has a link to the hub")
        wait_until = time.monotonic() + (0 if call.is_forwarded else LINK_WAIT_SECONDS)
        with contextlib.suppress(TimeoutError), self._waiters.watching(None) as changed:
            async with asyncio.timeout(OPEN_SECONDS):
                while True:
                    changed.clear()
                    if way := next((each for each in self._ways(member, call) if each not in tried), None):
                        tried.add(way)
                        try:
                            return await self._open_by(way, call)
                        except NoLink as error:
                            failure = NoLink(f"no connector of {member.name} has a working link: {error}")
                        except Busy as error:
                            failure = error
                    elif not await wait_for_event(changed, wait_until - time.monotonic()):
                        raise failure
        raise Unreachable(f"the connector of {member.name} gave no answer within {OPEN_SECONDS} s")

    async def _open_by(self, way: Way, call: Call) -> Stream | socket.socket:
        if isinstance(way, str):
            return await request_stream(way, self._keyring, call.cluster, call.target, forwarded=True)
        return await way.open(call.target)

    def _ways(self, member: LinkedMember, call: Call) -> Iterator[Way]:
        """Best first. A link that drains or may be cut is the last resort."""
        links = sorted(
            (link for link in member.links if link.is_ready),
            key=lambda link: (link.is_quiet, link.peer_drains, len(link.streams)),
        )
        yield from (link for link in links if not (link.is_quiet or link.peer_drains))
        if not call.is_forwarded:
            yield from self._replicas.with_link_to(member.name)
        yield from links

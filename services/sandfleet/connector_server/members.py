"""The members that have a connector, and their links to this replica."""

import asyncio
import contextlib
import socket
import ssl
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import cast

import structlog

from sandfleet.connector_server import metrics
from sandfleet.link.ends import HubEnd
from sandfleet.link.limits import Budget
from sandfleet.link.tls import HANDSHAKE_SECONDS, link_context, peer_fingerprint
from sandfleet.resources.fleet.connector import Credential, Enrolment
from sandfleet.runtime.signals import Signal

MAX_HANDSHAKES = 128

log = structlog.get_logger()


@dataclass(eq=False)
class LinkedMember:
    name: str
    uid: str
    enrolment: Enrolment
    links: list["MemberLink"] = field(default_factory=list)
    budget: Budget = field(default_factory=Budget)
    last_loss: str = ""
    """Why its last link was closed."""
    open_streams: Counter[str] = field(default_factory=Counter)
    """By host, those that another replica carries included."""


class MemberLink(HubEnd):
    """It belongs to no member until `admit` has seen its certificate, before any frame is read."""

    def __init__(self, changed: Callable[[], object], admit: Callable[["MemberLink"], str | None]) -> None:
        super().__init__(Budget(), changed)
        self._admit = admit
        self.certificate = ""
        self.local_host = ""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.certificate = peer_fingerprint(transport)
        self.local_host = transport.get_extra_info("sockname")[0].removeprefix("::ffff:")
        if reason := self._admit(self):
            metrics.REFUSED.labels(reason).inc()
            self._transport = cast(asyncio.Transport, transport)
            self.abort(reason)
        else:
            super().connection_made(transport)


class Members:
    """Says whose a certificate is. One that two members list is nobody's."""

    def __init__(self, max_links: int) -> None:
        self._max_links = max_links
        self._members: dict[str, LinkedMember] = {}
        self._owners: dict[str, LinkedMember] = {}
        self._credential: Credential | None = None
        self._context: ssl.SSLContext | None = None
        self._is_draining = False
        self.changed: Signal[[]] = Signal()

    def __iter__(self) -> Iterator[LinkedMember]:
        return iter(self._members.values())

    def get(self, name: str) -> LinkedMember | None:
        return self._members.get(name)

    def links(self) -> list[MemberLink]:
        return [link for member in self for link in member.links]

    def present(self, credential: Credential) -> None:
        """Raises `ssl.SSLError` or ValueError if it cannot be used. Open links stay."""
        if credential != self._credential:
            link_context(credential.certificate, credential.key, (), server_side=True)
            self._credential, self._context = credential, None

    def enrol(self, enrolments: Mapping[str, tuple[str, Enrolment]]) -> None:
        """Takes each member's UID and enrolment by its name, and closes the links that they do not allow."""
        if enrolments == {member.name: (member.uid, member.enrolment) for member in self}:
            return
        before, self._members = self._members, {}
        for name, (uid, enrolment) in enrolments.items():
            is_same = name in before and before[name].uid == uid
            self._members[name] = before[name] if is_same else LinkedMember(name, uid, enrolment)
            self._members[name].enrolment = enrolment
        listed = [(each, member) for member in self for each in member.enrolment.fingerprints]
        counts = Counter(each for each, _ in listed)
        self._owners, self._context = {each: member for each, member in listed if counts[each] == 1}, None
        for member in before.values():
            for link in list(member.links):
                if self._owners.get(link.certificate) is not member:
                    link.abort("its certificate has been revoked")
        self.changed.emit()

    def drain(self) -> None:
        self._is_draining = True
        for link in self.links():
            link.drain()

    async def accept(self, connection: socket.socket, _: Callable[[], object]) -> None:
        """Returns when the handshake has ended."""
        if not (context := self._tls()):
            connection.close()
            return
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: MemberLink(self.changed.emit, self._admit),
                connection,
                ssl=context,
                ssl_handshake_timeout=HANDSHAKE_SECONDS,
            )
        except OSError as error:
            is_unknown = isinstance(error, ssl.SSLCertVerificationError)
            metrics.REFUSED.labels("UnknownCertificate" if is_unknown else "FailedHandshake").inc()
            log.debug("handshake failed", error=str(error))

    def _tls(self) -> ssl.SSLContext | None:
        if self._credential and not self._context:
            own = self._credential
            self._context = link_context(own.certificate, own.key, (), server_side=True)
            for certificate in (each for member in self for each in member.enrolment.certificates):
                with contextlib.suppress(ssl.SSLError):  # One member's mistake must lock out no other.
                    self._context.load_verify_locations(cadata=certificate)
        return self._context

    def _admit(self, link: MemberLink) -> str | None:
        """Returns the reason for a refusal."""
        if not (member := self._owners.get(link.certificate)):
            return "UnknownCertificate"
        if len(member.links) >= self._max_links:
            return "TooManyLinks"
        if self._is_draining:
            return "Draining"
        link.budget = member.budget
        link.count_sent = metrics.BYTES.labels(member.name, "to_member").inc
        link.count_received = metrics.BYTES.labels(member.name, "from_member").inc
        member.links.append(link)
        link.closed.add_done_callback(lambda _: self._remove(member, link))
        return None

    def _remove(self, member: LinkedMember, link: MemberLink) -> None:
        member.links.remove(link)
        member.last_loss = link.closed.result()
        self.changed.emit()

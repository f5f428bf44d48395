"""A new connection to an agent, before it is handed to aiohttp or becomes a tunnel."""

import asyncio
import socket
from collections.abc import Mapping
from dataclasses import dataclass

import structlog
from multidict import CIMultiDict

from sandfleet.envd.identity import Identity
from sandfleet.messages.internal import Route

ANSWER_SECONDS = 8  # The agent may wait for a port at each of three addresses.
MAX_HEAD_BYTES = 8 << 10

log = structlog.get_logger()


class NotThere(Exception):
    """Nothing was sent, and a moment later or a newer route may do."""


class Paused(NotThere):
    """The sandbox is paused, though its route did not say so yet."""


@dataclass(frozen=True, slots=True)
class Head:
    status: int
    headers: Mapping[str, str]


class AgentSocket:
    """It reads only the heads of answers, so the socket is of no more use after one that has a body."""

    def __init__(self, connection: socket.socket, route: Route) -> None:
        self._connection = connection
        self._route = route

    async def identify(self) -> Identity:
        """Pod addresses get reused, so this comes before anything that is meant for the route's Pod."""
        head = await self.get("/health", {})
        identity = Identity.from_headers(head.headers)
        if head.status != 204 or not identity or identity.pod_uid != self._route.pod_uid:
            raise no_agent(self._route, "something else answers there")
        return identity

    async def get(self, target: str, headers: Mapping[str, str]) -> Head:
        loop, received = asyncio.get_running_loop(), b""
        lines = [f"GET {target} HTTP/1.1", "Host: agent", *map(": ".join, headers.items()), "", ""]
        try:
            async with asyncio.timeout(ANSWER_SECONDS):
                await loop.sock_sendall(self._connection, "\r\n".join(lines).encode())
                while b"\r\n\r\n" not in received:
                    if not (more := await loop.sock_recv(self._connection, MAX_HEAD_BYTES)):
                        raise ValueError("it closed the connection")
                    if len(received := received + more) > MAX_HEAD_BYTES:
                        raise ValueError("its answer is too long")
            return _parse(received.partition(b"\r\n\r\n")[0].decode("ascii"))
        except (OSError, ValueError) as error:
            raise no_agent(self._route, repr(error)[:200]) from None


def no_agent(route: Route, cause: str) -> NotThere:
    # The cause is not for the caller, who may be a preview's viewer: it can quote another Pod's answer.
    log.info("an agent does not answer", sandbox=route.id, error=cause)
    return NotThere("its own agent does not answer at its address")


def _parse(head: str) -> Head:
    first, *lines = head.split("\r\n")
    _, status, *_ = first.split(" ")
    fields = (line.partition(":") for line in lines)
    return Head(int(status), CIMultiDict([(name, value.strip()) for name, _, value in fields]))

"""Which sandbox, port and path a request is for. Pure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from sandfleet.envd.identity import ACCESS_TOKEN_HEADER, TRAFFIC_TOKEN_HEADER
from sandfleet.envd.pod import AGENT_PORT, INTERPRETER_PORT
from sandfleet.messages.labels import quoted
from sandfleet.resources.keys.signing import sandbox_named_by

ID_HEADER = "E2b-Sandbox-Id"
PORT_HEADER = "E2b-Sandbox-Port"

_HOST = re.compile(r"([0-9]+)-([a-z2-7]{20})\.")
_PATH = re.compile(r"/sandboxes/([^/?]+)/([^/?]*)/?")
_FIRST_SEGMENT = re.compile(r"/?([^/?]*)")
_AGENT_SEGMENTS = frozenset(
    ("health", "files", "envs", "metrics", "process.Process", "filesystem.Filesystem", "execute", "contexts")
)


class Refusal(Exception):
    """The gateway answers the request itself, with this status."""

    def __init__(self, status: int, message: str, **fields: object) -> None:
        super().__init__(message)
        self.fields = fields
        self.status = status


class NoAddress(Refusal):
    pass


@dataclass(slots=True)  # Not frozen, which would take each request longer.
class Address:
    sandbox: str
    port: int
    target: str
    """The path and query for the sandbox, as the caller encoded them."""
    prefix: str = ""
    """What was cut from the path."""
    agent_tokens: tuple[tuple[str, str], ...] = ()
    """Headers that the agent gets in place of the caller's."""

    @property
    def first_segment(self) -> str:
        return first_segment_of(self.target)

    @property
    def is_agents(self) -> bool:
        return self.port in (AGENT_PORT, INTERPRETER_PORT)


def is_agents_path(target: str) -> bool:
    return first_segment_of(target) in _AGENT_SEGMENTS


def first_segment_of(target: str) -> str:
    found = _FIRST_SEGMENT.match(target)
    return found[1] if found else ""


def address_of(raw_target: str, headers: Mapping[str, str]) -> Address:
    """The path comes late, so that a sandbox's own paths may start with /sandboxes."""
    if ID_HEADER in headers:
        return Address(headers[ID_HEADER], _port(headers.get(PORT_HEADER, ""), PORT_HEADER), raw_target)
    if found := _HOST.match(headers.get("Host", "").lower()):
        return Address(found[2], _port(found[1], "the port in the host name"), raw_target)
    if found := _PATH.match(raw_target):
        port = _port(found[2], "the port in /sandboxes/<id>/<port>/")
        return Address(found[1], port, "/" + raw_target[found.end() :], found[0].rstrip("/"))
    token = headers.get(ACCESS_TOKEN_HEADER) or headers.get(TRAFFIC_TOKEN_HEADER)
    if token and is_agents_path(raw_target):  # Older E2B SDKs, after a connect.
        return Address(sandbox_named_by(token), AGENT_PORT, raw_target)
    raise NoAddress(
        400,
        "name a sandbox and a port: by the path /sandboxes/<id>/<port>/, the host <port>-<id>.<domain>, "
        f"or the headers {ID_HEADER} and {PORT_HEADER}",
    )


def _port(text: str, where: str) -> int:
    if not (len(text) <= 5 and text.isascii() and text.isdecimal() and 0 < int(text) < 65536):
        raise Refusal(400, f"{where} must be a number from 1 to 65535, not {quoted(text)}")
    return int(text)

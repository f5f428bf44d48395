"""What a stream may ask for: an address and a port, or the member's API server."""

import ipaddress
import re

from sandfleet.link.refusals import BadRequest

API_SERVER = "api-server:443"
# The same server, for a connection that cannot be resumed, such as kubectl's exec. A drain waits for it.
API_SESSION = "api-session:443"
API_TARGETS = (API_SERVER, API_SESSION)
# With this in its CONNECT, a caller of an API server asks for a session.
SESSION_HEADER = "Sandfleet-Session"

_TARGET = re.compile(r"(?:([0-9.]+)|\[([0-9A-Fa-f:.]+)\]):([0-9]{1,5})")


def join_target(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_target(target: str) -> tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]:
    """Raises `BadRequest`. A name is never looked up."""
    try:
        if (match := _TARGET.fullmatch(target)) and 0 < int(match[3]) < 65536:
            return ipaddress.ip_address(match[1] or match[2]), int(match[3])
    except ValueError:
        pass
    raise BadRequest(f"{target[:80]!a} is not an IP address and a port")

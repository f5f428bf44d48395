"""A claim's options for traffic to its sandbox's ports. They are E2B's, under E2B's names."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from sandfleet.messages.labels import quoted

PORT_PLACEHOLDER = "${PORT}"
MAX_HOST_CHARS = 255
MAX_HTTPS_PORTS = 128
AGENT_PORTS = (49983, 49999)

_HOST = re.compile(r"(?:[A-Za-z0-9_-]+(?:\.[A-Za-z0-9_-]+)*\.?|\[[0-9A-Fa-f:.]+\])(?::([0-9]{1,5}))?")


def masked_host(mask: str, port: int) -> str:
    return mask.replace(PORT_PLACEHOLDER, str(port))


def is_host_mask(mask: str) -> bool:
    found = len(mask) <= MAX_HOST_CHARS and _HOST.fullmatch(masked_host(mask, 65535))
    return bool(found and int(found[1] or 0) < 65536)


def _host_mask(mask: str) -> str:
    if not is_host_mask(mask):
        example = f"localhost:{PORT_PLACEHOLDER}"
        raise ValueError(f"{quoted(mask)} must be a host in ASCII, with or without a port, such as {example}")
    return mask


def _https_ports(ports: list[int]) -> list[int]:
    if taken := [port for port in ports if port in AGENT_PORTS]:
        raise ValueError(f"{taken[0]} is the agent's port, which speaks no TLS")
    return sorted(set(ports))


HostMask = Annotated[str, Field(max_length=MAX_HOST_CHARS), AfterValidator(_host_mask)]
HttpsPorts = Annotated[
    list[Annotated[int, Field(ge=1, le=65535)]],
    Field(max_length=MAX_HTTPS_PORTS),
    AfterValidator(_https_ports),
]

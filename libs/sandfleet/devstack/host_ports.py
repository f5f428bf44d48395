"""The ports of the machine's loopback that sandboxes may reach. The nodes read them as each Pod starts."""

import json
from collections.abc import Iterable
from pathlib import Path

from sandfleet.devstack.errors import StackError
from sandfleet.devstack.state import write_private

HOST_NAME = "host.sandfleet.internal"
# Not an address that the agent dials for a preview, which therefore cannot lead to the machine.
HOST_ADDRESS = "127.0.0.254"
MAX_HOST_PORTS = 64


def checked_host_ports(ports: Iterable[int]) -> list[int]:
    distinct = sorted(set(ports))
    if wrong := [port for port in distinct if not 0 < port < 65536]:
        raise StackError(f"a host port must be from 1 to 65535, not {wrong[0]}")
    if len(distinct) > MAX_HOST_PORTS:
        raise StackError(f"at most {MAX_HOST_PORTS} host ports can be open, not {len(distinct)}")
    return distinct


def write_host_ports(directory: Path, ports: Iterable[int]) -> None:
    write_private(_path(directory), json.dumps(checked_host_ports(ports)))


def read_host_ports(directory: Path) -> list[int]:
    return list(json.loads(_path(directory).read_text())) if _path(directory).exists() else []


def _path(directory: Path) -> Path:
    return directory / "config" / "host-ports.json"

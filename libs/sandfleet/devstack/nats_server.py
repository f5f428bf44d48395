"""The stack's NATS server: JetStream, and a user for each service with only the rights that it declares."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from sandfleet.devstack.parts import Part
from sandfleet.devstack.processes import inherited_env
from sandfleet.devstack.state import State, write_private

if TYPE_CHECKING:
    from sandfleet.runtime.service import Service

NATS = "nats"
ADMIN_USER = "admin"
MAX_PAYLOAD_BYTES = 8 << 20
# Streams reserve their byte limits against this. Left out, it is a share of the disk that is free at start.
MAX_STORE_BYTES = 1 << 40


def nats_config(
    services: "Mapping[str, Service]", passwords: Mapping[str, str], *, listen: str, store_dir: str
) -> str:
    """A server's configuration. `passwords` has one for each service and one for the unrestricted `admin`."""
    users: list[dict[str, object]] = [{"user": ADMIN_USER, "password": passwords[ADMIN_USER]}]
    for name, service in services.items():
        users.append({"user": name, "password": passwords[name], "permissions": service.nats_permissions()})
    config = {
        "listen": listen,
        "max_payload": MAX_PAYLOAD_BYTES,
        "jetstream": {"store_dir": store_dir, "max_file_store": MAX_STORE_BYTES},
        "authorization": {"users": users},
    }
    # NATS reads JSON, but not its \u escapes.
    return json.dumps(config, indent=2, ensure_ascii=False) + "\n"


def write_nats_config(directory: Path, state: State, services: "Mapping[str, Service]") -> None:
    store_dir = str(directory / "nats")
    text = nats_config(services, state.nats_passwords, listen=state.address(NATS), store_dir=store_dir)
    write_private(directory / "config" / "nats.conf", text)


def nats_url(state: State, user: str = ADMIN_USER) -> str:
    return state.external_nats_url or f"nats://{user}:{state.nats_passwords[user]}@{state.address(NATS)}"


def nats_part(directory: Path, state: State) -> Part:
    command = [state.programs["nats-server"], "--config", str(directory / "config" / "nats.conf")]
    # The server recovers its streams before it listens for clients.
    return Part(name=NATS, command=command, env=inherited_env(), port=state.port(NATS), ready_path=None)

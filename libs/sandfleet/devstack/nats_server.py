"""The stack's NATS server: JetStream, and a user for each service with only the rights that it declares."""

import hashlib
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
    services: "Mapping[str, Service]",
    passwords: Mapping[str, str],
    *,
    listen: str,
    store_dir: str,
    store_key: str = "",
    tenants: bool = False,
) -> str:
    """A server's configuration. `passwords` has one for each service and one for the unrestricted `admin`.

    With `store_key`, the streams' files are encrypted.
    With `tenants`, it includes their file, which must be beside it.
    """
    from sandfleet.runtime import nats_accounts  # Late, so that the guard starts quickly.

    account = nats_accounts.services_account(services, passwords)
    encryption = {"cipher": "aes", "key": store_key} if store_key else {}
    config = {
        "listen": listen,
        "max_payload": MAX_PAYLOAD_BYTES,
        "jetstream": {"store_dir": store_dir, "max_file_store": MAX_STORE_BYTES, **encryption},
    }
    if not tenants:
        return nats_accounts.as_config(config | {"authorization": {"users": account["users"]}})
    settings = "".join(f"{name}: {nats_accounts.as_config(value)}" for name, value in config.items())
    return settings + nats_accounts.accounts_block(account)


def tenants_path(directory: Path) -> Path:
    from sandfleet.resources.keys.generated import TENANTS_FILE

    return directory / "config" / TENANTS_FILE


def nats_pid_path(directory: Path) -> Path:
    return directory / "pids" / f"{NATS}.pid"


def write_nats_config(directory: Path, state: State, services: "Mapping[str, Service]") -> None:
    listen, store_dir = state.address(NATS), str(directory / "nats")
    # From the one secret that a stack keeps for as long as its data.
    key = hashlib.sha256(f"nats-store/{state.signing_keys}".encode()).hexdigest()
    text = nats_config(
        services, state.nats_passwords, listen=listen, store_dir=store_dir, store_key=key, tenants=True
    )
    write_private(directory / "config" / "nats.conf", text)
    if not tenants_path(directory).exists():
        write_private(tenants_path(directory), "")


def nats_url(state: State, user: str = ADMIN_USER) -> str:
    return state.external_nats_url or f"nats://{user}:{state.nats_passwords[user]}@{state.address(NATS)}"


def nats_part(directory: Path, state: State) -> Part:
    command = [state.programs["nats-server"], "--config", str(directory / "config" / "nats.conf")]
    # The server recovers its streams before it listens for clients.
    return Part(name=NATS, command=command, env=inherited_env(), port=state.port(NATS), ready_path=None)

"""Flags and their variables. The services' settings library would cost every sandbox memory and time."""

import argparse
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import orjson

from sandfleet.envd import pod
from sandfleet.envd.preparation import PREPARATION_VARIABLE, Preparation
from sandfleet.envd.signing import Verifier
from sandfleet.envd.snapshots import Scope
from sandfleet.envd.user_namespace import BY_RUNTIME, BY_USER_NAMESPACE, CONFINED_BY_VARIABLE

VARIABLE_PREFIX = "SANDFLEET_AGENT_"
SUDOERS_FILE = "/etc/sudoers.d/sandfleet-user"  # For a prepared sandbox whose image names none.


@dataclass(frozen=True, kw_only=True)
class Settings:
    pod_uid: str
    public_keys: Verifier
    host: str
    port: int
    own_loopback: bool
    user: str | None
    confined_by: str | None
    sudoers_file: str | None
    warm_kernel: bool
    volumes: list[Path]
    snapshot_scope: Scope | None
    preparation: Preparation | None
    criu: bool
    csi_directory: str
    stall_seconds: float
    entrypoint: list[str]


def read_settings(arguments: Sequence[str]) -> Settings:
    parser = argparse.ArgumentParser(
        prog="sandfleet run agent", description="Serves commands, files and code from inside a sandbox."
    )

    def option(variable: str, read: Callable[[str], object], default: str | None, purpose: str) -> None:
        def checked(text: str) -> object:
            try:
                return read(text)
            except ValueError as error:
                raise argparse.ArgumentTypeError(f"{error} (also set by {variable})") from None

        flag = "--" + variable.removeprefix(VARIABLE_PREFIX).lower().replace("_", "-")
        value = os.environ.get(variable) or default
        parser.add_argument(flag, type=checked, default=value, help=f"{purpose} [{variable}]")

    option(pod.POD_UID_VARIABLE, _uid, "", "The Pod that init must be signed for")
    option(pod.PUBLIC_KEYS_VARIABLE, Verifier, "", "The keys that may sign init")
    option(pod.HOST_VARIABLE, str, os.environ.get("POD_IP") or "127.0.0.1", "The address to listen on")
    option(pod.PORT_VARIABLE, _port, str(pod.AGENT_PORT), "The port to listen on; 0 takes a free one")
    option(pod.OWN_LOOPBACK_VARIABLE, _boolean, "true", "The sandbox has a network of its own")
    option(f"{VARIABLE_PREFIX}USER", str, None, "The default user")
    option(CONFINED_BY_VARIABLE, _confinement, None, "What keeps the sandbox's root from the node")
    option(f"{VARIABLE_PREFIX}SUDOERS_FILE", str, None, "Where a confined agent gives the default user sudo")
    option(pod.WARM_KERNEL_VARIABLE, _boolean, "false", "Start the default context's kernel at once")
    option(pod.VOLUMES_VARIABLE, _paths, "", "The folders that outlast a pause, with colons between")
    option(pod.SNAPSHOT_SCOPE_VARIABLE, _object, None, "The files and processes that a snapshot covers")
    option(PREPARATION_VARIABLE, _object, None, "The pool's preparation, in JSON")
    option(pod.CRIU_VARIABLE, _boolean, "false", "A pause saves the processes with CRIU")
    option(pod.CSI_DIRECTORY_VARIABLE, str, pod.DEFAULT_CSI_DIRECTORY, "The volume shared with CSI drivers")
    option(f"{VARIABLE_PREFIX}STALL_SECONDS", _seconds, "300", "How long a transfer may make no progress")
    parser.add_argument("entrypoint", nargs="*", help="After --: a command to run, and to end with")
    given = parser.parse_args(arguments)
    if given.preparation is not None and os.geteuid() == 0:
        given.sudoers_file = given.sudoers_file or SUDOERS_FILE
    return Settings(**vars(given))


def _uid(text: str) -> str:
    if not (text and text.isascii() and text.isprintable()):
        raise ValueError("must be the Pod's metadata.uid")
    return text


def _port(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise ValueError("must be a number from 0 to 65535")
    return int(text)


def _paths(text: str) -> list[Path]:
    return [Path("/", each) for each in text.split(":") if each]


def _object(text: str) -> object:
    if not isinstance(fields := orjson.loads(text), dict):
        raise ValueError("must be a JSON object")
    return fields


def _confinement(text: str) -> str:
    if text not in (BY_USER_NAMESPACE, BY_RUNTIME):
        raise ValueError(f"must be {BY_USER_NAMESPACE} or {BY_RUNTIME}")
    return text


def _boolean(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ValueError("must be true or false")
    return text.lower() in ("true", "1")


def _seconds(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError("must be a number of seconds above 0")
    return float(text)

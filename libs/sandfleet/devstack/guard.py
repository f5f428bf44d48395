"""Holds a stack's slot, and stops the stack when its owner ends or its directory is removed."""

import signal
import socket
import sys
import time
from pathlib import Path

from sandfleet.devstack.nats_server import NATS
from sandfleet.devstack.postgres import POSTGRES, end_postgres
from sandfleet.devstack.processes import Process, ProcessTable, inherited_env
from sandfleet.devstack.state import STATE_FILE, State

GUARD = "guard"
POLL_SECONDS = 0.2
FLUSH_SECONDS = 5


def spawn_guard(directory: Path, state: State, slot_holder: socket.socket) -> None:
    program = f"from {__name__} import main; main()"
    command = [sys.executable, "-P", "-c", program, str(directory), state.owner or ""]
    with slot_holder:
        ProcessTable(directory).spawn(GUARD, command, inherited_env(), keep_open=[slot_holder.fileno()])


def end_everything(directory: Path) -> None:
    """The servers that store data go last, and are given time to write it."""
    processes = ProcessTable(directory)
    running = [name for name in processes.running() if name not in (GUARD, POSTGRES)]
    stores = [name for name in running if name == NATS or name.endswith("-etcd")]
    try:
        others = [name for name in running if name not in stores]
        processes.stop(others, grace_seconds=0, first_signal=signal.SIGKILL)
        processes.stop(stores, grace_seconds=FLUSH_SECONDS)
        end_postgres(directory)
    finally:
        processes.kill_all()


def main() -> None:
    directory = Path(sys.argv[1])
    owner = Process.parse(sys.argv[2]) if sys.argv[2] else None
    while (owner is None or owner.alive) and (directory / STATE_FILE).exists():
        time.sleep(POLL_SECONDS)
    end_everything(directory)
    if state := State.load(directory):
        state.is_up = False
        state.save(directory)
        print("Stopped the stack, because the process that owned it has ended.")

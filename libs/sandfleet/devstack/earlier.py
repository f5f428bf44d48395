"""The stack that a directory holds from before, and what `up` may change about it."""

import socket
from pathlib import Path

from sandfleet.devstack.addresses import hold_slot, is_free, slot_ports
from sandfleet.devstack.errors import StackError
from sandfleet.devstack.state import STATE_FILE, StackOptions, State

_OR_FRESH = "Or add --fresh, which deletes its data."


def earlier_stack(directory: Path, options: StackOptions) -> State | None:
    """None if there is nothing to carry on with. Refuses options that would leave some of it behind."""
    if options.fresh or not (directory / STATE_FILE).exists():
        return None
    if not (state := State.load(directory)):
        raise StackError(
            f"{directory / STATE_FILE} is damaged, or from a newer Sandfleet. Use another --dir. {_OR_FRESH}"
        )
    if not state.has_run:
        return None
    if options.node not in (None, state.node):
        raise StackError(f"the stack in {directory} has the {state.node} node. Leave out --node. {_OR_FRESH}")
    if options.members is not None and options.members < (members := len(state.clusters) - 1):
        raise StackError(
            f"the stack in {directory} has --members {members}, and can only gain members. "
            f"Leave out --members. {_OR_FRESH}"
        )
    return state


def take_slot_again(directory: Path, state: State) -> socket.socket:
    """Its clusters have stored their ports and their pods' addresses, so no other slot will do."""
    holder = hold_slot(state.slot)
    taken = [port for port in state.ports.values() if not is_free(port)] if holder else slot_ports(state.slot)
    if holder and not taken:
        return holder
    if holder:
        holder.close()
    raise StackError(
        f"the stack in {directory} needs port {taken[0]}, which another stack or program has. "
        f"Stop that one. {_OR_FRESH}"
    )

"""Starts the firewall."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from sandfleet.egress import pod
from sandfleet.envd.listener import listener_from_node
from sandfleet.firewall.addresses import Addresses
from sandfleet.firewall.context import Context
from sandfleet.firewall.control.http import HttpServer
from sandfleet.firewall.control.routes import Routes
from sandfleet.firewall.denials import DenialLog
from sandfleet.firewall.enforcer import Enforcer
from sandfleet.firewall.kernel.nftables import NftablesError
from sandfleet.firewall.kernel.packet_filter import PacketFilter, check_kernel
from sandfleet.firewall.kernel.ruleset import Layout
from sandfleet.firewall.logs import log_event
from sandfleet.firewall.settings import Settings, read_settings
from sandfleet.firewall.sockets import listen_everywhere, listen_on_loopback
from sandfleet.firewall.state import State

USAGE = """\
The sidecar that enforces a sandbox's network rules. The pod keeper sets its variables.
It closes the network namespace in which it runs, for good.

  --check    Only ask the kernel whether it would take the rules."""
NEEDS = "It needs NET_ADMIN, and Linux 5.13 or later with nftables"


def main(arguments: Sequence[str]) -> NoReturn:
    if list(arguments) not in ([], ["--check"]):
        print(USAGE)
        sys.exit(0 if arguments[0] in ("-h", "--help") else 2)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: os._exit(0))
    try:
        settings = None if arguments else read_settings(os.environ)
    except ValueError as error:
        sys.exit(f"The firewall cannot start: {error}")
    try:
        if settings:
            asyncio.run(_run(settings))
        else:
            check_kernel()
    except (NftablesError, PermissionError) as error:
        sys.exit(f"The firewall cannot start: {error}. {NEEDS}.")
    except OSError as error:
        sys.exit(f"The firewall cannot start: {error}")
    sys.exit(0)


async def _run(settings: Settings) -> None:
    asyncio.get_running_loop().set_exception_handler(
        lambda _, context: log_event("unexpected error", "error", context.get("exception"))
    )
    state, denials = State(settings.state_directory), DenialLog()
    resolvers = state.resolvers()
    handed = listener_from_node(pod.LISTENER_VARIABLE, pod.CONTROL_PORT)
    control = handed or listen_everywhere(pod.CONTROL_PORT)
    proxy = listen_on_loopback(pod.PROXY_PORT, socket.SOCK_STREAM)
    name_server = listen_on_loopback(pod.NAME_SERVER_PORT, socket.SOCK_STREAM, socket.SOCK_DGRAM)
    layout = Layout(
        None if handed else _port(control),
        _port(proxy[0]),
        _port(name_server[0]),
        Addresses.of(resolvers.addresses),
        settings.outside,
    )
    packets = PacketFilter(layout, denials)
    enforcer = Enforcer(settings, state, resolvers, packets, denials)
    enforcer.restore()
    log_event("started", revision=enforcer.status["revision"])
    await asyncio.gather(
        HttpServer(Routes(enforcer, packets, settings.verifier).handle).serve(control),
        _serve_on_demand("sandfleet.firewall.proxy.server", enforcer.context, proxy),
        _serve_on_demand("sandfleet.firewall.dns.server", enforcer.context, name_server),
    )


async def _serve_on_demand(module: str, context: Context, sockets: list[socket.socket]) -> None:
    """Most sandboxes never need these servers, whose libraries cost more memory than all the rest."""
    loop, is_needed = asyncio.get_running_loop(), asyncio.Event()
    for each in sockets:
        loop.add_reader(each, is_needed.set)
    await is_needed.wait()
    for each in sockets:
        loop.remove_reader(each)
    await import_module(module).serve(context, sockets)


def _port(listener: socket.socket) -> int:
    port: int = listener.getsockname()[1]
    return port

"""`sandfleet port-forward`."""

import asyncio
import contextlib
import re
from typing import Annotated

import typer

from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.options import ClaimId
from sandfleet.cli.shared.output import printable
from sandfleet.client import AsyncClient, Code, SandfleetError, State

CHECK_SECONDS = 5
_PORTS = re.compile(r"(?:([0-9]{0,5}):)?([0-9]{1,5})")

app = typer.Typer()


@app.command("port-forward")
@client_command
async def port_forward(
    client: AsyncClient,
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="[SANDBOX] [LOCAL:]REMOTE...",
            help="Where to, and the ports. LOCAL is by default REMOTE, and :REMOTE takes a free port.",
        ),
    ],
    claim: ClaimId = None,
    address: Annotated[
        str, typer.Option(help="The address to listen on. Whoever reaches it reaches the sandbox's port.")
    ] = "127.0.0.1",
) -> None:
    """Carry TCP connections from this machine to a sandbox's ports, until Ctrl-C or the sandbox's end."""
    pairs = [_pair(word) for word in (words if claim else words[1:])]
    if not pairs:
        raise typer.BadParameter("name a sandbox, and then at least one port", param_hint="REMOTE")
    sandbox = await client.get(None if claim else words[0], claim=claim)
    async with contextlib.AsyncExitStack() as stack:
        forwards = [
            await stack.enter_async_context(
                sandbox.forward_port(remote, local_port=local, address=address, on_error=_report)
            )
            for local, remote in pairs
        ]
        for forward in forwards:
            host = f"[{forward.address}]" if ":" in forward.address else forward.address
            typer.echo(f"Forwarding {host}:{forward.local_port} to port {forward.port}")
        while sandbox.state != State.ENDED:
            await asyncio.sleep(CHECK_SECONDS)
            try:
                await sandbox.refresh()
            except SandfleetError as error:
                if not error.retryable:  # Forwards need neither NATS nor a claimer.
                    raise
    raise SandfleetError(Code.WRONG_STATE, f"sandbox {sandbox.id} has ended ({sandbox.reason})")


def _pair(word: str) -> tuple[int, int]:
    if found := _PORTS.fullmatch(word):
        remote = int(found[2])
        local = remote if found[1] is None else int(found[1] or 0)
        if 0 < remote < 65536 and local < 65536:
            return local, remote
    raise typer.BadParameter(f"{word!r} must be REMOTE or LOCAL:REMOTE, with ports from 1 to 65535")


def _report(error: SandfleetError) -> None:
    typer.echo(printable(f"A connection failed: {error.message}"), err=True)

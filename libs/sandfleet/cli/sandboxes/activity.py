"""`sandfleet ps` and `sandfleet logs`."""

import asyncio
import codecs
import contextlib
import sys
import time
from datetime import timedelta
from functools import partial
from typing import Annotated

import typer

from sandfleet.cli.sandboxes.execute import BROKEN_PIPE
from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.options import ClaimId, Output, SandboxId
from sandfleet.cli.shared.output import (
    Format,
    print_json,
    print_table,
    printable_lines,
    short_duration,
    write_all,
)
from sandfleet.client import AsyncClient, AsyncSandbox, Code, CommandInfo, SandfleetError
from sandfleet.client.retries import Retries

POLL_SECONDS = 0.5

app = typer.Typer()


@app.command()
@client_command
async def ps(
    client: AsyncClient,
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    with_ended: Annotated[bool, typer.Option("--all", "-a", help="Also those that have ended.")] = False,
    output: Output = Format.TABLE,
) -> None:
    """List the commands that run in a sandbox."""
    found = await (await client.get(sandbox, claim=claim)).commands()
    found = [each for each in found if with_ended or each.exit_code is None]
    if output is Format.JSON:
        print_json({"commands": [each.plain() for each in found]})
        return
    rows = [(each.id, each.pid, each.user, _state(each), _age(each), each.command) for each in found]
    print_table([("ID", "PID", "USER", "STATE", "AGE", "COMMAND"), *rows])


@app.command()
@client_command
async def logs(
    client: AsyncClient,
    sandbox: SandboxId = None,
    command: Annotated[str | None, typer.Argument(metavar="[COMMAND]", help="A command's id or pid.")] = None,
    claim: ClaimId = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the end.")] = False,
) -> None:
    """Show a command's kept output, or else when a sandbox's commands started and how they ended."""
    if claim and not command:
        sandbox, command = None, sandbox
    found = await client.get(sandbox, claim=claim)
    try:
        await (_show_output(found, command, follow) if command else _show_log(found, follow))
    except BrokenPipeError:
        raise typer.Exit(BROKEN_PIPE) from None


async def _show_output(sandbox: AsyncSandbox, command: str, follow: bool) -> None:
    """A pipe gets the very bytes. A terminal gets text, since old output must not steer it."""
    process = await sandbox.connect(int(command) if command.isdecimal() else command)
    decoders = {file: codecs.getincrementaldecoder("utf-8")("replace") for file in (sys.stdout, sys.stderr)}
    async with contextlib.aclosing(process.output(follow=follow)) as pieces:
        async for stream, data in pieces:
            file, shown = sys.stdout if stream == "stdout" else sys.stderr, data
            if stream == "gap":
                shown += b"\n"
            elif file.isatty():
                shown = printable_lines(decoders[file].decode(data)).encode()
            write_all(file, shown)


async def _show_log(sandbox: AsyncSandbox, follow: bool) -> None:
    entries, since = await sandbox.logs(), None
    while True:
        for entry in entries:
            moment, about = f"{entry.timestamp.astimezone():%Y-%m-%d %H:%M:%S}", entry.fields.get("id", "-")
            print_table([(moment, entry.level.ljust(5), about, entry.message)])
            since = entry.timestamp + timedelta(milliseconds=1)
        if not follow:
            return
        await asyncio.sleep(POLL_SECONDS)
        try:
            entries = await Retries().call(partial(sandbox.logs, since=since))
        except SandfleetError as error:
            if error.code != Code.WRONG_STATE:  # That sandbox has ended or is paused.
                raise
            return


def _state(command: CommandInfo) -> str:
    if command.exit_code is None:
        return "running"
    if command.exit_code >= 0:
        return f"exited ({command.exit_code})"
    return "timed out" if command.timed_out else "killed"


def _age(command: CommandInfo) -> str:
    return short_duration(time.time() - command.started_at.timestamp()) if command.started_at else ""

"""`sandfleet exec` and `sandfleet shell`."""

import asyncio
import contextlib
import os
import shutil
import signal
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Annotated, Any, Unpack, cast

import typer
from typer.core import TyperCommand

from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.options import ClaimId, SandboxId
from sandfleet.cli.shared.output import printable, write_all
from sandfleet.client import AsyncClient, AsyncProcess, AsyncSandbox, SandfleetError
from sandfleet.client.commands import DEFAULT_TERM, NamedOptions, ShellOptions, StartOptions, communicate
from sandfleet.client.process import INPUT_CHUNK_BYTES, Window

KILLED = 137
BROKEN_PIPE = 141
STDIN = 0

app = typer.Typer()


class ExecOptions(NamedOptions, total=False):
    # Unlike the client's `run`, the command has no time limit by default.
    timeout_seconds: Annotated[float | None, "When to kill the program. By default never."]


class _ProgramLast(TyperCommand):
    """Our options end where the program begins, so that the -i of `sed -i` is sed's even without `--`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.allow_interspersed_args = False
        options, words, has_claim = self._split(ctx, args)
        if words and not has_claim:  # More options may follow the sandbox.
            options, program, _ = self._split(ctx, options + words[1:])
            args = [*options, words[0], *program]
        return super().parse_args(ctx, args)

    def _split(self, ctx: Any, args: list[str]) -> tuple[list[str], list[str], bool]:
        values = self.make_parser(ctx).parse_args(list(args))[0]
        words = list(values["words"]) if isinstance(values.get("words"), tuple | list) else []
        return args[: len(args) - len(words)], words, "claim" in values


@app.command("exec", cls=_ProgramLast)
@client_command
async def execute(
    client: AsyncClient,
    words: Annotated[
        list[str],
        typer.Argument(metavar="[SANDBOX] -- PROGRAM [ARGUMENT]...", help="What to run, and where."),
    ],
    claim: ClaimId = None,
    stdin: Annotated[bool, typer.Option("--stdin", "-i", help="Pass standard input on.")] = False,
    tty: Annotated[bool, typer.Option("--tty", "-t", help="Run it on a terminal. Type with -it.")] = False,
    background: Annotated[
        bool, typer.Option("--background", "-d", help="Print the command's id, and leave it running.")
    ] = False,
    **options: Unpack[ExecOptions],
) -> None:
    """Run a program in a sandbox, with no shell between, and exit as it does. Ctrl-C kills it."""
    sandbox_id, command = (None, words) if claim else (words[0], words[1:])
    if not command:
        raise typer.BadParameter("give a sandbox or --claim, and then a program", param_hint="PROGRAM")
    if background and stdin:
        raise typer.BadParameter("a command in the background cannot have our input", param_hint="--stdin")
    if tty and stdin and not os.isatty(STDIN):
        raise typer.BadParameter("standard input is no terminal, so leave out -t", param_hint="--tty")
    given = cast("StartOptions", options) | {"timeout_seconds": options["timeout_seconds"] or None}
    given = _on_terminal(given) if tty else given
    sandbox = await client.get(sandbox_id, claim=claim)
    if background:
        process = await sandbox.start(command, **given)
        typer.echo(printable(process.id or str(process.pid)))
    else:
        await _run_in_foreground(sandbox, command, given | {"open_input": stdin})


@app.command()
@client_command
async def shell(
    client: AsyncClient, sandbox: SandboxId = None, claim: ClaimId = None, **options: Unpack[ShellOptions]
) -> None:
    """Open bash in a sandbox. If standard input is no terminal, it is run as a script."""
    given = cast("StartOptions", options) | {"open_input": True}
    found = await client.get(sandbox, claim=claim)
    if os.isatty(STDIN):  # By -i, the agent knows how to give this shell the image's PATH.
        await _run_in_foreground(found, ["/bin/bash", "-i", "-l"], _on_terminal(given))
    else:
        await _run_in_foreground(found, ["/bin/bash", "-l"], given)


def _on_terminal(options: StartOptions) -> StartOptions:
    env = {"TERM": os.environ.get("TERM", DEFAULT_TERM), **(options.get("env") or {})}
    return options | {"env": env, "terminal": _window()}


async def _run_in_foreground(sandbox: AsyncSandbox, command: list[str], options: StartOptions) -> None:
    has_input = options.get("open_input")
    try:
        async with sandbox._commands.foreground(command, options) as process:
            with (
                _terminal_given_to(process)
                if has_input and process.has_terminal
                else contextlib.nullcontext()
            ):
                listeners = partial(write_all, sys.stdout), partial(write_all, sys.stderr)
                result = await communicate(process, standard_input() if has_input else None, *listeners)
    except BrokenPipeError:
        raise typer.Exit(BROKEN_PIPE) from None
    raise typer.Exit(result.exit_code if result.exit_code >= 0 else KILLED)


async def standard_input() -> AsyncIterator[bytes]:
    """A read may block for ever, so it is on a thread that the exit does not wait for."""
    loop, wanted = asyncio.get_running_loop(), threading.Semaphore()
    chunks: asyncio.Queue[bytes] = asyncio.Queue()

    def read() -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            with contextlib.suppress(OSError):
                while wanted.acquire() and (chunk := os.read(STDIN, INPUT_CHUNK_BYTES)):
                    loop.call_soon_threadsafe(chunks.put_nowait, chunk)
            loop.call_soon_threadsafe(chunks.put_nowait, b"")

    threading.Thread(target=read, daemon=True).start()
    while chunk := await chunks.get():
        wanted.release()
        yield chunk


@contextlib.contextmanager
def _terminal_given_to(process: AsyncProcess) -> Iterator[None]:
    """Every key, Ctrl-C too, and every change of size."""
    import termios  # Late, since Windows has neither.
    import tty

    async def pass_sizes_on() -> None:
        while await resized.wait():
            resized.clear()
            with contextlib.suppress(SandfleetError):
                await process.resize(*_window())

    loop, resized, before = asyncio.get_running_loop(), asyncio.Event(), termios.tcgetattr(STDIN)
    loop.add_signal_handler(signal.SIGWINCH, resized.set)
    resizing = loop.create_task(pass_sizes_on())
    try:
        tty.setraw(STDIN, termios.TCSADRAIN)
        yield
    finally:
        resizing.cancel()
        with contextlib.suppress(termios.error):  # It has hung up.
            termios.tcsetattr(STDIN, termios.TCSADRAIN, before)


def _window() -> Window:
    return Window(*(os.get_terminal_size(STDIN) if os.isatty(STDIN) else shutil.get_terminal_size()))

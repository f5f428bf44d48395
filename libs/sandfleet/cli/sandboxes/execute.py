"""`sandfleet exec` and `sandfleet shell`."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, Any, Unpack

import typer
from typer.core import TyperCommand

from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.options import ClaimId, SandboxId
from sandfleet.client import AsyncClient, SandfleetError
from sandfleet.client.commands import INPUT_CHUNK_BYTES, Process, ShellOptions, Window, communicate, started

KILLED = 137
BROKEN_PIPE = 141
STDIN = 0

app = typer.Typer()


class ExecOptions(ShellOptions, total=False):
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
    **options: Unpack[ExecOptions],
) -> None:
    """Run a program in a sandbox, with no shell between, and exit as it does. Ctrl-C kills it."""
    sandbox, command = (None, words) if claim else (words[0], words[1:])
    if not command:
        raise typer.BadParameter("give a sandbox or --claim, and then a program", param_hint="PROGRAM")
    options["timeout_seconds"] = options["timeout_seconds"] or None
    agent = (await client.get(sandbox, claim=claim)).agent
    async with started(agent, command, options, has_input=stdin) as process:
        raise typer.Exit(await _relay(process, has_input=stdin))


@app.command()
@client_command
async def shell(
    client: AsyncClient, sandbox: SandboxId = None, claim: ClaimId = None, **options: Unpack[ShellOptions]
) -> None:
    """Open bash in a sandbox. If standard input is no terminal, it is run as a script."""
    window = _window() if os.isatty(STDIN) else None
    terminal = {"TERM": os.environ.get("TERM", "xterm-256color")} if window else {}
    given: ExecOptions = {**options, "env": terminal | (options["env"] or {}), "timeout_seconds": None}
    # By -i, the agent knows how to give this shell the image's PATH.
    bash = ["/bin/bash", "-i", "-l"] if window else ["/bin/bash", "-l"]
    agent = (await client.get(sandbox, claim=claim)).agent
    async with started(agent, bash, given, has_input=True, pty=window) as process:
        with _terminal_given_to(process) if window else contextlib.nullcontext():
            raise typer.Exit(await _relay(process, has_input=True))


async def _relay(process: Process, *, has_input: bool) -> int:
    def show(stream: str, data: bytes) -> None:
        descriptor, rest = (sys.stderr if stream == "stderr" else sys.stdout).fileno(), memoryview(data)
        while rest:
            rest = rest[os.write(descriptor, rest) :]

    try:
        exit_code = await communicate(process, _standard_input() if has_input else None, show)
    except BrokenPipeError:
        return BROKEN_PIPE
    return exit_code if exit_code >= 0 else KILLED


async def _standard_input() -> AsyncIterator[bytes]:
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
def _terminal_given_to(process: Process) -> Iterator[None]:
    """Every key, Ctrl-C too, and every change of size."""
    import termios  # Late, since Windows has neither.
    import tty

    async def pass_sizes_on() -> None:
        while await resized.wait():
            resized.clear()
            with contextlib.suppress(SandfleetError):
                await process.resize(_window())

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
    return Window(*os.get_terminal_size(STDIN))

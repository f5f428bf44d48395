"""A sandbox's commands and terminals.

On a command's socket, binary messages are its output and its input. The others are JSON: from the browser
`{"shown": bytes}` and `{"size": [columns, rows]}`, and to it `{"isLive": true}` after the kept output and
`{"exitCode": code}` at the end.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Annotated

from aiohttp import WSMsgType, web
from pydantic import Field

from sandfleet.client import AsyncProcess, CommandInfo
from sandfleet.console.routing import Routes, poll, read_json
from sandfleet.console.screens.inside import distrusting_agent, entered
from sandfleet.console.viewer import Viewer
from sandfleet.kube import Json
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.requests import Request
from sandfleet.runtime.tasks import race

PATH = "/api/sandboxes/{id}"
LIST_SECONDS = 1
MAX_COMMANDS = 1000
MAX_TEXT_CHARS = 300
# Its last word tells it from the terminals that others have opened.
SHELL = ("/bin/sh", "-c", "command -v bash >/dev/null && exec bash -l; exec sh -l", "sandfleet-console")
MESSAGE_BYTES = 64 << 10
MAX_UNSHOWN_BYTES = 512 << 10
MAX_UNSENT_BYTES = 1 << 20
SHOW_SECONDS = 120
MIN_PROMPT_SECONDS = 300

Size = Annotated[list[Annotated[int, Field(ge=1, le=1000)]], Field(min_length=2, max_length=2)]

routes = Routes()


class NewCommand(Request):
    command: Annotated[str, Field(min_length=1)]


class NewTerminal(Request):
    size: Size


class Control(Request):
    shown: Annotated[int, Field(ge=0)] = 0
    size: Size | None = None


def shell_variables(idle_seconds: int | None) -> dict[str, str]:
    """A shell that somebody has left open would keep its sandbox from ever being idle, so it ends itself.

    TMOUT is set at the prompt, since in the environment it would also end the `read` of every script.
    """
    if not idle_seconds:
        return {}
    return {"PROMPT_COMMAND": f"TMOUT={max(idle_seconds, MIN_PROMPT_SECONDS)}; export -n PROMPT_COMMAND"}


@routes.feed(f"{PATH}/commands")
async def commands(viewer: Viewer, request: web.Request) -> AsyncIterator[object]:
    sandbox = await entered(viewer, request)

    async def newest_first() -> list[Json]:
        return [_shown(each) for each in (await sandbox.commands())[: -MAX_COMMANDS - 1 : -1]]

    with distrusting_agent():
        async for found in poll(newest_first, LIST_SECONDS):
            yield found


@routes.post(f"{PATH}/commands")
async def start(viewer: Viewer, request: web.Request) -> Json:
    wanted, sandbox = NewCommand.check(await read_json(request)), await entered(viewer, request)
    with distrusting_agent():
        return {"id": str((await sandbox.start(wanted.command)).id)}


@routes.post(f"{PATH}/terminals")
async def open_terminal(viewer: Viewer, request: web.Request) -> Json:
    columns, rows = NewTerminal.check(await read_json(request)).size
    sandbox = await entered(viewer, request)
    variables = shell_variables(sandbox.pause_when_idle_seconds)
    with distrusting_agent():
        return {"id": str((await sandbox.start(SHELL, terminal=(columns, rows), env=variables)).id)}


@routes.delete(f"{PATH}/commands/{{command}}")
async def kill(viewer: Viewer, request: web.Request) -> Json:
    sandbox = await entered(viewer, request)
    with distrusting_agent():
        return {"wasRunning": await (await sandbox.connect(request.match_info["command"])).kill()}


@routes.socket(f"{PATH}/commands/{{command}}/stream")
async def stream(viewer: Viewer, request: web.Request, ws: web.WebSocketResponse) -> None:
    sandbox = await entered(viewer, request)
    with distrusting_agent():
        relay = _Relay(await sandbox.connect(request.match_info["command"]), ws)
        await race(relay.send_output(), relay.receive(), relay.pass_input())


def _shown(command: CommandInfo) -> Json:
    fields = command.plain() | {"isShell": command.has_terminal and command.command.endswith(SHELL[-1])}
    return fields | {name: text[:MAX_TEXT_CHARS] for name, text in fields.items() if isinstance(text, str)}


class _Relay:
    """Joins a command to a browser. Output goes no faster than the browser shows it."""

    def __init__(self, process: AsyncProcess, ws: web.WebSocketResponse) -> None:
        self._process = process
        self._ws = ws
        self._unshown_bytes = 0
        self._was_shown = asyncio.Event()
        self._input = bytearray()
        self._size: list[int] | None = None
        self._has_input = asyncio.Event()

    async def send_output(self) -> None:
        await self._send_output(follow=False)
        await self._ws.send_json({"isLive": True})
        await self._send_output(follow=True)
        await self._ws.send_json({"exitCode": int(self._process.exit_code or 0)})

    async def receive(self) -> None:
        """It waits for nothing else, so a command that reads no input cannot hold up its output."""
        async for message in self._ws:
            if message.type is WSMsgType.BINARY:
                self._input += message.data
                if len(self._input) > MAX_UNSENT_BYTES:
                    raise SandfleetError(Code.OVERLOADED, "the command has left 1 MiB of input unread")
            elif message.type is WSMsgType.TEXT:
                control = Control.parse(message.data.encode())
                self._unshown_bytes = max(self._unshown_bytes - control.shown, 0)
                self._size = control.size or self._size
                self._was_shown.set()
            self._has_input.set()

    async def pass_input(self) -> None:
        while await self._has_input.wait():
            self._has_input.clear()
            data, size, self._input, self._size = bytes(self._input), self._size, bytearray(), None
            try:
                if size:
                    await self._process.resize(*size)
                if data:
                    await self._process.write(data)
            except SandfleetError as error:
                if error.code not in (Code.NOT_FOUND, Code.INVALID):  # It has ended, or takes no input.
                    raise

    async def _send_output(self, *, follow: bool) -> None:
        async with contextlib.aclosing(self._process.output(follow=follow)) as pieces:
            async for name, piece in pieces:
                data = piece + b"\r\n" if name == "gap" else piece
                for start in range(0, len(data), MESSAGE_BYTES):
                    await self._wait_for_room()
                    self._unshown_bytes += len(part := data[start : start + MESSAGE_BYTES])
                    await self._ws.send_bytes(part)

    async def _wait_for_room(self) -> None:
        try:
            async with asyncio.timeout(SHOW_SECONDS):
                while self._unshown_bytes >= MAX_UNSHOWN_BYTES:
                    self._was_shown.clear()
                    await self._was_shown.wait()
        except TimeoutError:
            raise SandfleetError(Code.TIMEOUT, "the browser has stopped showing the output") from None

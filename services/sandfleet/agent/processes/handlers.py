"""The methods of `process.Process`, and our own routes about commands.

docs/reference/agent.md lists the fields that we add to envd's messages.
"""

import asyncio
import base64
import math
import signal
from pathlib import Path

from aiohttp import web

from sandfleet.agent.auth import Authenticator
from sandfleet.agent.http import connect
from sandfleet.agent.http.bodies import STALL_SECONDS, json_response
from sandfleet.agent.http.errors import invalid
from sandfleet.agent.http.json_fields import Fields, Json
from sandfleet.agent.processes.command import Command
from sandfleet.agent.processes.ids import lasting_folder
from sandfleet.agent.processes.launch import terminal_size
from sandfleet.agent.processes.sandbox_log import SandboxLog
from sandfleet.agent.processes.table import CommandTable
from sandfleet.agent.system.activity import Activity
from sandfleet.agent.system.children import Children
from sandfleet.agent.system.users import Users

SIGNALS = {f"SIGNAL_{each.name}": each for each in signal.Signals}
UNTIL = ("start", "now", "end")
MAX_OFFSET = 2**63 - 1
MAX_WRITER_CHARS = 32


class ProcessHandlers:
    def __init__(
        self,
        auth: Authenticator,
        users: Users,
        children: Children,
        tasks: asyncio.TaskGroup,
        volumes: list[Path],
        activity: Activity,
    ) -> None:
        self._users = users
        self._log = SandboxLog()
        id_folder = lasting_folder(users.default.home, volumes)
        self._table = CommandTable(auth, id_folder, children, tasks, self._log, activity)

    def routes(self) -> list[web.RouteDef]:
        methods = {
            "Start": connect.streaming(self._start),
            "Connect": connect.streaming(self._connect),
            "StreamInput": connect.streaming(self._stream_input),
            "List": connect.unary(self._list),
            "SendInput": connect.unary(self._send_input),
            "CloseStdin": connect.unary(self._close_stdin),
            "SendSignal": connect.unary(self._send_signal),
            "Update": connect.unary(self._update),
        }
        return [
            *(web.post(f"/process.Process/{name}", handler) for name, handler in methods.items()),
            web.get("/commands", self._summaries),
            web.get("/commands/epoch", self._epoch),
            web.get("/logs", self._log.answer),
        ]

    async def _start(self, stream: connect.Stream) -> None:
        message, request = await stream.only_message(), stream.request
        offset, until = _reading(message)
        command = self._table.start(message, self._users.of_call(request), connect.timeout_seconds(request))
        await self._follow(command, stream, offset, until)

    async def _connect(self, stream: connect.Stream) -> None:
        message = await stream.only_message()
        await self._follow(self._selected(message), stream, *_reading(message))

    async def _follow(self, command: Command, stream: connect.Stream, offset: int | None, until: str) -> None:
        """A reader with no offset gets all that is kept, since what an earlier one was sent may be lost."""
        output = command.output
        if (offset or 0) > output.end:
            raise invalid(f"offset {offset} is beyond the {output.end} bytes that the command has written")
        stop = output.end if until == "now" and not output.has_ended else math.inf
        start = {"pid": command.pid, "id": command.id, "hasTerminal": command.has_terminal}
        start |= {"epoch": self._table.generated_ids.epoch}
        if until == "start":
            await stream.send({"event": {"start": start}})
            return
        with output.attach(offset or 0) as reader:
            await stream.send({"event": {"start": start | {"offset": reader.offset}}})
            if offset is None and reader.offset:  # The SDKs can be told in no other way.
                notice = f"[sandfleet: the first {reader.offset} bytes of output are no longer kept]"
                name, line_end = ("pty", "\r\n") if command.has_terminal else ("stderr", "\n")
                await stream.send(_data(name, (notice + line_end).encode()))
            while reader.offset < stop:
                if reader.offset < output.end:
                    await stream.send(_data(*reader.read()))
                elif command.ending:
                    await stream.send({"event": {"end": command.ending}})
                    return
                else:
                    await stream.wait(reader.wait, keepalive={"event": {"keepalive": {}}})

    async def _list(self, _: web.Request, __: Fields) -> Json:
        return {
            "processes": [
                {"pid": each.pid, "config": each.process.config, **({"tag": each.tag} if each.tag else {})}
                for each in self._table.commands.values()
                if each.process and not each.process.has_exited
            ]
        }

    async def _summaries(self, _: web.Request) -> web.Response:
        return json_response([command.summary() for command in self._table.commands.values()])

    async def _epoch(self, _: web.Request) -> web.Response:
        return json_response({"epoch": self._table.generated_ids.epoch})

    async def _send_input(self, request: web.Request, message: Fields) -> Json:
        await _give_input(self._selected(message), message, request)
        return {}

    async def _stream_input(self, stream: connect.Stream) -> None:
        command = None
        async for message in stream.messages():
            if message.has("start"):
                command = self._selected(message.part("start"))
                command.running()
            elif message.has("data"):
                if not command:
                    raise invalid("start must come before data")
                await _give_input(command, message.part("data"), stream.request)
        await stream.send({})

    async def _close_stdin(self, _: web.Request, message: Fields) -> Json:
        await self._selected(message).running().close_stdin()
        return {}

    async def _send_signal(self, _: web.Request, message: Fields) -> Json:
        if not (number := SIGNALS.get(message.text("signal"))):
            raise invalid("signal must be the name of one, such as SIGNAL_SIGTERM or SIGNAL_SIGKILL")
        self._selected(message).running().send_signal(number, descendants=message.flag("descendants"))
        return {}

    async def _update(self, _: web.Request, message: Fields) -> Json:
        process = self._selected(message).running()
        if message.has("pty"):
            process.resize(terminal_size(message))
        return {}

    def _selected(self, message: Fields) -> Command:
        return self._table.select(message.part("process"))


def _reading(message: Fields) -> tuple[int | None, str]:
    """From which offset the caller reads, and until when."""
    if (until := message.text("until") or "end") not in UNTIL:
        raise invalid(f"until must be one of {', '.join(UNTIL)}")
    return message.number("offset", MAX_OFFSET) if message.has("offset") else None, until


def _data(name: str, data: bytes) -> Json:
    return {"event": {"data": {name: base64.b64encode(data).decode()}}}


async def _give_input(command: Command, message: Fields, request: web.Request) -> None:
    given, seconds = message.part("input"), request.app[STALL_SECONDS]
    kind = "pty" if given.has("pty") else "stdin"
    data, writer = given.binary(kind), message.text("writer")
    if len(writer) > MAX_WRITER_CHARS:
        raise invalid(f"writer may have at most {MAX_WRITER_CHARS} characters")
    if writer:
        await command.send_input_once(kind, data, seconds, writer, message.number("offset", MAX_OFFSET))
        return
    async with command.running().input_turn(kind, seconds) as process_input:
        await process_input.write(data)

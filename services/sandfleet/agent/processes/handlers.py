"""The methods of `process.Process`."""

import asyncio
import signal

from aiohttp import web

from sandfleet.agent.auth import Authenticator
from sandfleet.agent.http import connect
from sandfleet.agent.http.bodies import STALL_SECONDS
from sandfleet.agent.http.errors import Failure, invalid
from sandfleet.agent.http.json_fields import Fields, Json
from sandfleet.agent.processes.launch import launch, terminal_size
from sandfleet.agent.processes.process import Process
from sandfleet.agent.system.children import Children
from sandfleet.agent.system.users import Users

MAX_PROCESSES = 256
SIGNALS = {"SIGNAL_SIGTERM": signal.SIGTERM, "SIGNAL_SIGKILL": signal.SIGKILL}


class ProcessHandlers:
    def __init__(
        self, auth: Authenticator, users: Users, children: Children, tasks: asyncio.TaskGroup
    ) -> None:
        self._auth = auth
        self._users = users
        self._children = children
        self._tasks = tasks
        self._processes: dict[int, Process] = {}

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
        return [web.post(f"/process.Process/{name}", handler) for name, handler in methods.items()]

    async def _start(self, stream: connect.Stream) -> None:
        message = await stream.only_message()
        if len(self._processes) >= MAX_PROCESSES:
            raise Failure("resource_exhausted", f"{MAX_PROCESSES} commands are running, which is the limit")
        config, tag = _config(message.part("process")), message.text("tag")
        user = self._users.of_call(stream.request)
        process = Process(launch(self._children, message, user, self._auth.variables), config, tag)
        self._processes[process.pid] = process
        self._tasks.create_task(self._supervise(process, connect.timeout_seconds(stream.request)))
        await _follow(process, stream)

    async def _supervise(self, process: Process, seconds: float | None) -> None:
        last_event = await process.run(seconds)
        if self._processes.get(process.pid) is process:  # A slow reader can outlast the reuse of a PID.
            del self._processes[process.pid]  # First, so that nobody attaches too late for the last event.
        await process.publish(last_event)

    async def _connect(self, stream: connect.Stream) -> None:
        await _follow(self._selected(await stream.only_message()), stream)

    async def _list(self, _: web.Request, __: Fields) -> Json:
        return {
            "processes": [
                {
                    "pid": process.pid,
                    "config": process.config,
                    **({"tag": process.tag} if process.tag else {}),
                }
                for process in self._processes.values()
            ]
        }

    async def _send_input(self, request: web.Request, message: Fields) -> Json:
        await _give_input(self._selected(message), message.part("input"), request)
        return {}

    async def _stream_input(self, stream: connect.Stream) -> None:
        process = None
        async for message in stream.messages():
            if message.has("start"):
                process = self._selected(message.part("start"))
            elif message.has("data"):
                if not process:
                    raise invalid("start must come before data")
                await _give_input(process, message.part("data").part("input"), stream.request)
        await stream.send({})

    async def _close_stdin(self, _: web.Request, message: Fields) -> Json:
        await self._selected(message).close_stdin()
        return {}

    async def _send_signal(self, _: web.Request, message: Fields) -> Json:
        if not (number := SIGNALS.get(message.text("signal"))):
            raise invalid(f"signal must be {' or '.join(SIGNALS)}")
        self._selected(message).send_signal(number)
        return {}

    async def _update(self, _: web.Request, message: Fields) -> Json:
        process = self._selected(message)
        if message.has("pty"):
            process.resize(terminal_size(message))
        return {}

    def _selected(self, message: Fields) -> Process:
        selector = message.part("process")
        if tag := selector.text("tag"):
            found = next((process for process in self._processes.values() if process.tag == tag), None)
        else:
            found = self._processes.get(selector.number("pid"))
        if not found:
            wanted = f"tag {tag!r}" if tag else f"pid {selector.number('pid')}"
            raise Failure("not_found", f"process with {wanted} not found")
        return found


def _config(process: Fields) -> Json:
    config = {"cmd": process.text("cmd"), "args": process.texts("args"), "envs": process.variables("envs")}
    return config | {"cwd": cwd} if (cwd := process.text("cwd")) else config


async def _follow(process: Process, stream: connect.Stream) -> None:
    with process.attach() as events:
        event: Json = {"start": {"pid": process.pid}}
        await stream.send({"event": event})
        while "end" not in event:
            event = await stream.wait(events.get, keepalive={"event": {"keepalive": {}}})
            await stream.send({"event": event})


async def _give_input(process: Process, given: Fields, request: web.Request) -> None:
    kind = "pty" if given.has("pty") else "stdin"
    await process.send_input(kind, given.binary(kind), request.app[STALL_SECONDS])

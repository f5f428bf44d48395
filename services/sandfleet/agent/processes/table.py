"""A sandbox's commands: those that run, and the latest that have ended."""

import asyncio
import itertools
import shlex
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from pathlib import Path

import orjson

from sandfleet.agent.auth import Authenticator
from sandfleet.agent.http.errors import Failure, invalid
from sandfleet.agent.http.json_fields import Fields, Json
from sandfleet.agent.processes.command import Command
from sandfleet.agent.processes.ids import ChosenIds, GeneratedIds, cannot_repeat, check_id, digest
from sandfleet.agent.processes.launch import launch
from sandfleet.agent.processes.output import Output, OutputStore
from sandfleet.agent.processes.process import Process
from sandfleet.agent.processes.sandbox_log import SandboxLog
from sandfleet.agent.system.activity import Activity
from sandfleet.agent.system.children import Children
from sandfleet.agent.system.clock import Timer
from sandfleet.agent.system.users import User

MAX_RUNNING = 256
MAX_ENDED = 256  # Of those that ended with a reader attached, and as many of the others.
ENDED_SECONDS = 3600
MAX_LINE_CHARS = 300
MAX_TAG_CHARS = 1000
# Kubernetes keeps it while a container restarts, and it takes ids when the disk is full or read-only.
SHARED_MEMORY = Path("/dev/shm")


class CommandTable:
    def __init__(
        self,
        auth: Authenticator,
        id_folder: Path,
        children: Children,
        tasks: asyncio.TaskGroup,
        log: SandboxLog,
        activity: Activity,
    ) -> None:
        self._auth = auth
        self._id_folder = id_folder
        self._children = children
        self._tasks = tasks
        self._log = log
        self._activity = activity
        self._store = OutputStore()
        self._numbers = itertools.count(1)
        self._running = 0
        # By whether it was read, so that a run of quick commands pushes out no result that is still awaited.
        self._expiries: dict[bool, dict[Command, Timer]] = {True: {}, False: {}}
        self.generated_ids = GeneratedIds(auth.identity.boot)
        self.commands: dict[str, Command] = {}  # By id, in the order of their starts.

    def start(self, message: Fields, user: User, seconds: float | None) -> Command:
        """Starts the command of a `Start` request, or finds the one that it repeats.

        Nothing here waits, so of two concurrent repeats one finds what the other started.
        """
        config, tag = _config(message.part("process")), message.text("tag")
        descendants = message.flag("descendants")
        if len(tag) > MAX_TAG_CHARS:
            raise invalid(f"tag may have at most {MAX_TAG_CHARS} characters")
        recording: AbstractContextManager[None] = nullcontext()
        if command_id := message.text("id"):
            check_id(command_id)
            identity = [config, user.name, message.has("pty"), message.flag("stdin", default=True)]
            identity.append(message.text("inputDigest"))
            command_digest = digest(orjson.dumps(identity, option=orjson.OPT_SORT_KEYS))
            ids = self.generated_ids if message.flag("generatedId") else self._chosen_ids
            if earlier := self._started_before(command_id, command_digest, ids):
                return earlier
            if ids is self.generated_ids or message.has("epoch"):
                self.generated_ids.check_remembers(message.text("epoch"))
            recording = ids.recording(command_id, command_digest)
        if self._running >= MAX_RUNNING:
            raise Failure("resource_exhausted", f"{MAX_RUNNING} commands are running, which is the limit")
        with recording:
            launched = launch(self._children, message, user, self._auth.variables)
            process = Process(launched, config, self._children.clock)
        command = Command(
            id=command_id or f"{self._auth.identity.boot[:8]}-{next(self._numbers)}",
            pid=process.pid,
            tag=tag,
            line=_line([config["cmd"], *config["args"]]),
            user=user.name,
            has_terminal=message.has("pty"),
            output=Output(self._store),
            process=process,
        )
        self.commands[command.id] = command
        self._running += 1
        self._activity.begin()
        self._log.add("info", f"Started: {command.line}", command, event_type="process_start", user=user.name)
        self._tasks.create_task(self._supervise(command, process, seconds, descendants))
        return command

    def select(self, selector: Fields) -> Command:
        """Pids are reused and tags repeat, so one that runs comes first, and then the latest."""
        if command_id := selector.text("id"):
            wanted, found = f"id {command_id!r}", [self.commands.get(command_id)]
        elif tag := selector.text("tag"):
            wanted, found = f"tag {tag!r}", [each for each in self.commands.values() if each.tag == tag]
        else:
            pid = selector.number("pid")
            wanted, found = f"pid {pid}", [each for each in self.commands.values() if each.pid == pid]
        latest_first = filter(None, reversed(found))
        if not (command := min(latest_first, key=lambda each: not each.process, default=None)):
            raise Failure("not_found", f"process with {wanted} not found")
        return command

    @cached_property
    def _chosen_ids(self) -> ChosenIds:
        # A volume may have served another sandbox before.
        name = f"command-ids-{digest(self._auth.variables['E2B_SANDBOX_ID'].encode()).hex()}"
        return ChosenIds([self._id_folder / name, SHARED_MEMORY / name])

    def _started_before(
        self, command_id: str, command_digest: bytes, ids: GeneratedIds | ChosenIds
    ) -> Command | None:
        recorded, command = ids.find(command_id), self.commands.get(command_id)
        if recorded is None and command is None:
            return None
        # A generated id may be forgotten while its command runs.
        if recorded != command_digest and (recorded or ids is not self.generated_ids):
            raise Failure("already_exists", f"the id {command_id} belongs to a different command")
        if command is None:
            raise cannot_repeat(
                f"command {command_id} was started before, and is not run again. Its result is gone: "
                "the agent has restarted, or the command ended too long ago"
            )
        return command

    async def _supervise(
        self, command: Command, process: Process, seconds: float | None, descendants: bool
    ) -> None:
        code = await process.run(command.output, seconds, descendants=descendants)
        status = command.record_end(code, is_timed_out=process.is_timed_out)["status"]
        self._running -= 1
        self._activity.end()
        text = f"Killed at its timeout of {seconds:g} s" if process.is_timed_out else f"Ended: {status}"
        level, exit_code = "warn" if code else "info", str(max(code, -1))
        self._log.add(level, text, command, event_type="process_end", exit_code=exit_code)
        expiries = self._expiries[command.output.was_read]
        expiries[command] = self._children.clock.call_later(ENDED_SECONDS, lambda: self._forget(command))
        if len(expiries) > MAX_ENDED:
            self._forget(next(iter(expiries)))

    def _forget(self, command: Command) -> None:
        self._expiries[command.output.was_read].pop(command).cancel()
        if self.commands.get(command.id) is command:
            del self.commands[command.id]
        command.output.discard()


def _config(process: Fields) -> Json:
    config = {"cmd": process.text("cmd"), "args": process.texts("args"), "envs": process.variables("envs")}
    return config | {"cwd": cwd} if (cwd := process.text("cwd")) else config


def _line(words: list[str]) -> str:
    """As its caller wrote it, without the shell that the clients put around a line."""
    line = words[3] if len(words) == 4 and words[:3] == ["/bin/bash", "-l", "-c"] else shlex.join(words)
    return line if len(line) <= MAX_LINE_CHARS else line[: MAX_LINE_CHARS - 3] + "..."

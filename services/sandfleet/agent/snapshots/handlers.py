"""Serves /snapshot and /restore. A child process does the work, and the agent only carries the bytes."""

import asyncio
import fcntl
import logging
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Protocol
from urllib.parse import quote

from aiohttp import web

from sandfleet.agent.auth import Authenticator
from sandfleet.agent.http.bodies import STALL_SECONDS, StreamedResponse
from sandfleet.agent.http.errors import Failure, as_failure, invalid
from sandfleet.agent.logs import log_event
from sandfleet.agent.snapshots.freezer import thaw
from sandfleet.agent.snapshots.job import Job
from sandfleet.agent.snapshots.layout import Tree
from sandfleet.agent.system import own_python
from sandfleet.agent.system.children import Children
from sandfleet.agent.system.descriptors import Descriptor
from sandfleet.agent.system.gate import Gate
from sandfleet.envd import frames, snapshots
from sandfleet.envd.preparation import Stage

if TYPE_CHECKING:
    from sandfleet.agent.snapshots.criu.processes import Processes

WORKER = "sandfleet.agent.snapshots.worker"
TURN_SECONDS = 30
END_SECONDS = 5
CHUNK_BYTES = 256 * 2**10
PIPE_BYTES = 2**20
MAX_MESSAGE_CHARS = 500


class RestoreListener(Protocol):
    def before_restore(self) -> None:
        """May refuse it with a `Failure`."""

    def after_restore(self) -> None: ...


class Worker:
    def __init__(self, children: Children, action: str, job: str) -> None:
        self._errors, errors = Descriptor.pipe()
        command = own_python.command_for(WORKER, action, job)
        with errors:
            try:
                self._child, self.input, self.output = children.start_piped(command, stderr=errors, cwd="/")
            except OSError:
                self._errors.close()
                raise
        with suppress(OSError):  # A user has only so much room for pipes.
            fcntl.fcntl(self.input if action == "restore" else self.output, fcntl.F_SETPIPE_SZ, PIPE_BYTES)

    async def succeed(self) -> None:
        said = b""
        while chunk := await self._errors.read():
            said = (said + chunk)[-CHUNK_BYTES:]
        if code := await self._child.wait():
            cause = said.decode(errors="replace").strip().rpartition("\n")[2]
            ending = f"signal {-code}" if code < 0 else f"code {code}"
            raise Failure("failed_precondition", cause or f"the agent's worker ended with {ending}")

    async def end(self) -> None:
        for pipe in (self.input, self.output, self._errors):
            pipe.close()
        for number in (signal.SIGTERM, signal.SIGKILL):
            if not self._child.exited.is_set():
                self._child.signal_group(number)
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._child.wait(), END_SECONDS)


class SnapshotHandlers:
    def __init__(self, auth: Authenticator, job: Job, children: Children, tasks: asyncio.TaskGroup) -> None:
        self._auth = auth
        self._job = job
        self._children = children
        self._turn = asyncio.Lock()
        self.gate = Gate()
        self.processes: Processes | None = None  # In a pool with CRIU.
        self.preparer: RestoreListener | None = None
        thaw(job.state)  # The last agent may have been killed together with its worker.
        if job.needs_baseline:
            tasks.create_task(self._record_baseline())

    def routes(self) -> list[web.RouteDef]:
        return [web.post(snapshots.SAVE_PATH, self._save), web.post(snapshots.RESTORE_PATH, self._restore)]

    async def _save(self, request: web.Request) -> web.StreamResponse:
        self._admit(request)
        if (volumes := request.query.get("volumes")) not in ("true", "false"):
            raise invalid("volumes must be true or false")
        if _is_for_pause(request) and not self._auth.is_paused:
            raise Failure("failed_precondition", "the sandbox is not frozen: it has restarted or was resumed")
        if self._auth.stage is Stage.LACKS_FILES:
            raise Failure("unavailable", "its container has restarted, and waits for its pool's files")
        action = "save-with-volumes" if volumes == "true" else "save"
        if not (processes := self._processes_for(request)):
            return await self._send(request, action)
        async with processes.dumped(self.at_rest) as failure:
            if failure:
                log_event("The processes cannot be saved", logging.WARNING)
            outcome = quote(failure[:MAX_MESSAGE_CHARS], errors="replace") if failure else snapshots.SAVED
            return await self._send(request, action, () if failure else processes.TREES, outcome)

    async def _send(
        self, request: web.Request, action: str, memory: Sequence[Tree] = (), outcome: str | None = None
    ) -> web.StreamResponse:
        stall = min(request.app[STALL_SECONDS], snapshots.STALL_SECONDS)
        async with StreamedResponse(request, snapshots.CONTENT_TYPE, stall) as stream:
            if outcome:
                stream.response.headers[snapshots.PROCESSES_HEADER] = outcome
            try:
                async with self._working(action, with_ids=_is_for_pause(request), memory=memory) as worker:
                    while (data := await _next_output(worker)) is not None:
                        await stream.write(frames.HEADER.pack(snapshots.DATA_FLAG, len(data)) + data)
                    await worker.succeed()
            except (Failure, TimeoutError) as error:
                if not stream.response.prepared:
                    raise
                failure = as_failure(error)
                await stream.write(frames.end_frame(failure.code, failure.message))
            else:
                await stream.write(frames.end_frame())
        return stream.response

    async def _restore(self, request: web.Request) -> web.Response:
        self._admit(request)
        if _is_for_pause(request) and self._auth.identity.initialised:  # It would undo its owner's work.
            raise Failure("unavailable", "the sandbox has been resumed already")
        stall = min(request.app[STALL_SECONDS], snapshots.STALL_SECONDS)
        revived, discarded = self._processes_for(request), _is_for_pause(request) and self.processes
        memory = revived.TREES if revived else discarded.DISCARDED_TREES if discarded else ()
        async with self._working("restore", with_ids=_is_for_pause(request), memory=memory) as worker:
            if self.preparer:  # The worker changes nothing before it is given bytes.
                self.preparer.before_restore()
            with suppress(BrokenPipeError):  # The worker says why.
                while True:
                    async with asyncio.timeout(stall):
                        data = await request.content.readany()
                    if not data:
                        break
                    await worker.input.write(data)
            worker.input.close()
            await worker.succeed()
            if self.preparer:
                self.preparer.after_restore()
            if revived:
                revived.restore(request)
            elif discarded:
                discarded.discard_dump()
        return web.Response(status=204)

    def _processes_for(self, request: web.Request) -> "Processes | None":
        if request.query.get("processes") != "true":
            return None
        if not (_is_for_pause(request) and self.processes):
            raise invalid("processes are saved and restored only for a pause, in a pool with agent.criu")
        return self.processes

    def _admit(self, request: web.Request) -> None:
        self._auth.admit_transfer(request)
        if self._job.refusal:
            raise Failure("unimplemented", f"this sandbox has no snapshots: {self._job.refusal}")

    async def _record_baseline(self) -> None:
        with suppress(Failure, OSError):  # A save then says that it is missing.
            async with self._working("baseline") as worker:
                await worker.succeed()

    @asynccontextmanager
    async def at_rest(self) -> AsyncIterator[None]:
        """While no worker runs, and the agent's own calls change no file."""
        await self._take_turn()
        try:
            await self._close_gate()
            yield
        finally:
            self.gate.open()
            self._turn.release()

    async def _take_turn(self) -> None:
        try:
            async with asyncio.timeout(TURN_SECONDS):
                await self._turn.acquire()
        except TimeoutError:
            raise Failure("unavailable", "another save or restore of this sandbox is running") from None

    @asynccontextmanager
    async def _working(
        self, action: str, *, with_ids: bool = False, memory: Sequence[Tree] = ()
    ) -> AsyncIterator[Worker]:
        await self._take_turn()
        worker = None
        try:
            if action.startswith("save"):
                await self._close_gate()
            worker = Worker(self._children, action, self._job.encoded(with_ids=with_ids, memory=memory))
            async with asyncio.timeout(snapshots.MAX_SECONDS):
                yield worker
        except Failure as failure:
            log_event("A snapshot's worker failed", logging.WARNING, action=action, reason=failure.message)
            raise
        finally:
            # In a task of its own, since this one is cancelled if the caller goes away.
            await asyncio.shield(asyncio.create_task(self._finish(worker)))

    async def _close_gate(self) -> None:
        try:
            async with asyncio.timeout(TURN_SECONDS):
                await self.gate.close()
        except TimeoutError:
            raise Failure("unavailable", "the agent is still moving or removing files") from None

    async def _finish(self, worker: Worker | None) -> None:
        try:
            if worker:
                await worker.end()
        finally:
            thaw(self._job.state)
            self.gate.open()
            self._turn.release()


def _is_for_pause(request: web.Request) -> bool:
    return request.query.get("pause") == "true"


async def _next_output(worker: Worker) -> bytes | None:
    """Empty if there is none for a while, and None at the end."""
    with suppress(TimeoutError):
        async with asyncio.timeout(snapshots.KEEPALIVE_SECONDS):
            return await worker.output.read(CHUNK_BYTES) or None
    return b""

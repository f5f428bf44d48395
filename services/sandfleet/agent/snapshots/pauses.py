"""Serves /freeze, which `sandfleet.envd.pauses` describes."""

import asyncio
import os
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, suppress
from pathlib import Path
from typing import NamedTuple

from aiohttp import web

from sandfleet.agent.auth import Authenticator
from sandfleet.agent.http.errors import Failure, invalid
from sandfleet.agent.logs import log_event
from sandfleet.agent.snapshots.errors import Refusal
from sandfleet.agent.snapshots.freezer import freeze, note, noted, read_process, thaw
from sandfleet.agent.snapshots.job import Job
from sandfleet.agent.system.activity import Activity
from sandfleet.agent.system.clock import RunClock
from sandfleet.agent.system.gate import Gate
from sandfleet.envd.pauses import FREEZE_PATH, RESTARTED_STATUS
from sandfleet.envd.waking import NOT_IDLE_STATUS

MAX_GENERATION = 2**63 - 1
MAX_ID_CHARS = 64
_NOTE = "order"


class Order(NamedTuple):
    """The last that the agent has followed."""

    generation: int = 0
    pause: str = ""
    """Empty for an order to thaw."""
    container: str = ""


class Pauses:
    """Its notes outlast the agent and the container. They are names alone, which even a full folder takes."""

    def __init__(
        self,
        auth: Authenticator,
        job: Job,
        clock: RunClock,
        gate: Gate,
        at_rest: Callable[[], AbstractAsyncContextManager[None]],
        activity: Activity,
    ) -> None:
        self._auth = auth
        self._job = job
        self._clock = clock
        self._gate = gate
        self._at_rest = at_rest
        self._activity = activity
        self._container = container_mark(job.marker)
        self._turn = asyncio.Lock()
        self._order = max(self._noted(), default=Order())

    def routes(self) -> list[web.RouteDef]:
        return [web.post(FREEZE_PATH, self._follow)]

    @property
    def _notes(self) -> Path:
        return Path(self._job.state, "pause")

    def frozen_pids(self) -> list[int]:
        """In the order in which they were stopped."""
        return [pid for _, pid, _, _ in noted(str(self._notes))]

    def move_in(self, frozen_pids: list[int]) -> None:
        """The same pause goes on in a new container, in which CRIU has restored these processes."""
        self._container = container_mark(self._job.marker)
        self._note(self._order._replace(container=self._container))
        for order, process in enumerate(filter(None, map(read_process, frozen_pids))):
            note(str(self._notes), order, process)

    async def recover(self) -> None:
        """After a restart of the agent alone, the sandbox is still paused."""
        if self._order.pause and self._order.container == self._container:
            with suppress(Failure):
                await self._freeze()
            self._mark(is_paused=True)
        else:
            thaw(str(self._notes))

    async def _follow(self, request: web.Request) -> web.Response:
        message = await self._auth.signed_message(request)
        pause, generation = message.text("pause", required=True), message.number("generation", MAX_GENERATION)
        if not (pause.isascii() and pause.isalnum() and len(pause) <= MAX_ID_CHARS):
            raise invalid(f"pause must be up to {MAX_ID_CHARS} letters and digits")
        if self._job.refusal:
            raise Failure("unimplemented", f"this sandbox has no snapshots: {self._job.refusal}")
        obeying = self._obey(pause, generation, message.flag("frozen"), message.number("idleSeconds"))
        # In a task of its own, since this one is cancelled if the caller goes away.
        await asyncio.shield(asyncio.create_task(obeying))
        return web.Response(status=204)

    async def _obey(self, pause: str, generation: int, is_frozen: bool, idle_seconds: int) -> None:
        async with self._turn:
            last = self._order
            if last.pause == pause and last.container != self._container:
                message = "the sandbox's container restarted while it was frozen"
                raise Failure("failed_precondition", message, status=RESTARTED_STATUS)
            if generation < last.generation:
                return
            was_paused = self._auth.is_paused
            if is_frozen and not was_paused:
                self._require_idle(idle_seconds)
                try:
                    await self._freeze(idle_seconds)
                    self._note(Order(generation, pause, self._container))
                except BaseException:
                    self._thaw()
                    raise
            elif is_frozen:
                self._note(Order(generation, pause, self._container))
            else:
                self._note(Order(generation))
                self._thaw()
            if was_paused != is_frozen:
                log_event("Frozen" if is_frozen else "Thawed", pause=pause)

    async def _freeze(self, idle_seconds: int = 0) -> None:
        """Not beside a save, which would let those go on that it has stopped."""
        async with self._at_rest():
            self._require_idle(idle_seconds)  # Nothing waits from here to the mark, so no call slips in.
            self._mark(is_paused=True)
            self._make_folder()
            try:
                await asyncio.to_thread(freeze, self._job.processes, os.getpid(), str(self._notes))
            except Refusal as refusal:
                raise Failure("failed_precondition", str(refusal)) from None

    def _require_idle(self, seconds: int) -> None:
        if self._activity.idle_seconds < seconds:
            raise Failure("failed_precondition", "the sandbox is in use again", status=NOT_IDLE_STATUS)

    def _thaw(self) -> None:
        self._activity.note()
        thaw(str(self._notes))
        self._mark(is_paused=False)

    def _mark(self, *, is_paused: bool) -> None:
        self._auth.is_paused = is_paused
        self._gate.set_paused(is_paused)
        (self._clock.stop if is_paused else self._clock.start)()

    def _make_folder(self) -> None:
        for folder in (self._notes.parent, self._notes):
            folder.mkdir(0o700, exist_ok=True)

    def _note(self, order: Order) -> None:
        self._make_folder()
        self._path_of(order).touch(0o600)
        for older in set(self._noted()) - {order}:
            self._path_of(older).unlink(missing_ok=True)
        self._order = order

    def _noted(self) -> list[Order]:
        found = []
        for path in self._notes.glob(f"{_NOTE}_*"):
            with suppress(ValueError):
                _, generation, pause, container = path.name.split("_")
                found.append(Order(int(generation), pause, container))
        return found

    def _path_of(self, order: Order) -> Path:
        return self._notes / "_".join(map(str, (_NOTE, *order)))


def container_mark(marker: str) -> str:
    """Differs from one start of the container to the next, and not from one of the agent to the next."""
    first, made_at = read_process(1), 0
    with suppress(OSError):
        made_at = Path(marker).lstat().st_ctime_ns
    return f"{made_at}.{first and first.started}"

"""The agent's side of a dump and a restore. The supervisor's docstring has the steps."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

from aiohttp import web

from sandfleet.agent.auth import Authenticator
from sandfleet.agent.http.listener import Listener
from sandfleet.agent.logs import log_event
from sandfleet.agent.settings import read_settings
from sandfleet.agent.snapshots.criu import channel, obstacles
from sandfleet.agent.snapshots.errors import Refusal
from sandfleet.agent.snapshots.job import Job
from sandfleet.agent.snapshots.layout import MEMORY, Tree
from sandfleet.agent.snapshots.pauses import Pauses
from sandfleet.agent.system.trust import TRUST


class Processes:
    TREES = (Tree("processes", str(channel.DUMP), MEMORY, ""), Tree("shared memory", "/dev/shm", MEMORY, ""))
    """What a snapshot with processes has besides the files."""
    DISCARDED_TREES = tuple(tree._replace(path=str(channel.DUMP)) for tree in TREES)

    def __init__(self, auth: Authenticator, job: Job, pauses: Pauses, listener: Listener) -> None:
        self._auth = auth
        self._job = job
        self._pauses = pauses
        self._listener = listener
        self._first_mounts = obstacles.mount_points()
        self._turn = asyncio.Lock()

    @asynccontextmanager
    async def dumped(
        self, at_rest: Callable[[], AbstractAsyncContextManager[None]]
    ) -> AsyncIterator[str | None]:
        """Dumps a frozen sandbox for as long as the block lasts. Gives why there is no dump, or None.

        In the Pod where the dump is restored, this call goes on too. Its caller is gone there, so it raises.
        """
        async with self._turn:
            try:
                async with at_rest():
                    # In a task of its own, or a caller who goes away would leave no listener.
                    failure = await asyncio.shield(asyncio.create_task(self._dump()))
                yield failure
            finally:
                self.discard_dump()

    def restore(self, request: web.Request) -> None:
        """From the dump that came with the files. This agent ends here, and the supervisor answers."""
        if not request.transport:
            raise ConnectionAbortedError("the caller has gone")
        identity, caller = self._auth.identity, request.transport.get_extra_info("socket")
        message = {"action": "restore", "boot": identity.boot, "headers": identity.headers()}
        with _connected() as supervisor:
            channel.send(supervisor, message, [self._listener.fileno(), caller.fileno()])
        os.kill(os.getpid(), signal.SIGSTOP)

    def discard_dump(self) -> None:
        """Not in a thread, which could outlast its turn. The agent serves nobody meanwhile anyway."""
        channel.clear_dump()

    async def _dump(self) -> str | None:
        try:
            obstacles.check(self._listener.fileno(), self._job.layout(), self._first_mounts)
        except (Refusal, OSError) as error:
            return str(error)
        frozen = self._pauses.frozen_pids()
        with _connected() as supervisor:
            channel.send(supervisor, {"action": "dump"}, [self._listener.fileno()])
        self._listener.close()
        os.kill(os.getpid(), signal.SIGSTOP)
        with _connected() as supervisor:
            outcome, [listening] = channel.receive(supervisor)
            if boot := outcome.get("boot"):
                self._move_in(boot, frozen)
            await self._listener.reopen(listening)
            channel.send(supervisor, {})
        if boot:
            raise ConnectionAbortedError("the dump's caller stayed with the last Pod")
        failure: str | None = outcome["failure"]
        return failure

    def _move_in(self, boot: str, frozen: list[int]) -> None:
        """Takes the place of the agent that this Pod started with."""
        self._listener.drop_connections()
        for entry in filter(None, Path("/proc/1/environ").read_bytes().split(b"\0")):
            name, _, value = entry.partition(b"=")
            os.environb[name] = value
        settings = read_settings(sys.argv[1:])
        self._auth.move_to(settings.pod_uid, settings.public_keys, boot)
        self._job.move_to(settings)
        self._first_mounts = obstacles.mount_points()
        if TRUST:
            TRUST.write_again()
        self._pauses.move_in(frozen)
        log_event("Restored from a dump", processes=len(frozen))


def _connected() -> socket.socket:
    supervisor = channel.new_socket()
    try:
        supervisor.connect(channel.SOCKET)
    except OSError:
        supervisor.close()
        raise
    return supervisor

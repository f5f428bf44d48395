"""Puts the agent together and runs it, beside the image's own entrypoint if it is given one."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import NoReturn

from sandfleet.agent.auth import Authenticator
from sandfleet.agent.building.handlers import BuildHandlers
from sandfleet.agent.csi.mounts import Mounts
from sandfleet.agent.files.handlers import FileHandlers
from sandfleet.agent.files.transfers import Transfers
from sandfleet.agent.http.errors import Failure
from sandfleet.agent.http.listener import Listener
from sandfleet.agent.interpreter.handlers import InterpreterHandlers
from sandfleet.agent.logs import configure_logs, log_event
from sandfleet.agent.metrics import Metrics
from sandfleet.agent.preparation.handlers import Preparer
from sandfleet.agent.processes.handlers import ProcessHandlers
from sandfleet.agent.server import serving
from sandfleet.agent.settings import Settings, read_settings
from sandfleet.agent.snapshots.handlers import SnapshotHandlers
from sandfleet.agent.snapshots.job import Job
from sandfleet.agent.snapshots.pauses import Pauses
from sandfleet.agent.system.activity import Activity
from sandfleet.agent.system.children import Child, Children
from sandfleet.agent.system.root import require_user_namespace, set_up_user
from sandfleet.agent.system.users import Users, container_environment
from sandfleet.agent.tunnels.handlers import TunnelHandlers
from sandfleet.envd.pod import INJECTED_VARIABLE

FILE_THREADS = 8
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
OTHER_FORWARDED_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH)


class _Stopped(Exception):
    """Ends the task group, and with it every task of the agent."""


def main(arguments: Sequence[str], on_listening: Callable[[], None] = lambda: None) -> NoReturn:
    settings = read_settings(arguments)
    configure_logs()
    try:
        sys.exit(asyncio.run(_run(settings, on_listening)))
    except (Failure, OSError) as error:
        sys.exit(f"The agent cannot start: {error}")


async def _run(settings: Settings, on_listening: Callable[[], None]) -> int:
    if os.environ.get(INJECTED_VARIABLE):
        log_event("Standing by, since the Pod has an injected agent")
        return await _wait_for_the_end(settings.entrypoint, Children())
    if settings.criu:  # Or its capabilities would count on the node.
        require_user_namespace()
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(FILE_THREADS))
    auth = Authenticator(settings.pod_uid, settings.public_keys)
    users = Users(settings.user, withholds_sudo=bool(settings.sudoers_file) and not settings.confined_by)
    children = Children()
    set_up_user(users.default, settings.sudoers_file, settings.confined_by)
    mounts = Mounts(settings.csi_directory, auth, users, children)
    metrics, activity = Metrics(users.default), Activity()
    code = 0
    try:
        async with asyncio.TaskGroup() as tasks:
            interpreter = InterpreterHandlers(auth, users, children, tasks)
            processes = ProcessHandlers(auth, users, children, tasks, settings.volumes, activity)
            files, transfers = FileHandlers(users, tasks), Transfers(users)
            tunnels = TunnelHandlers(auth, own_loopback=settings.own_loopback)
            job, listener = Job(settings), Listener()
            snapshots = SnapshotHandlers(auth, job, children, tasks)
            pauses = Pauses(auth, job, children.clock, snapshots.gate, snapshots.at_rest, activity)
            if settings.criu:
                # Here, so that other pools' agents do not hold it in memory.
                from sandfleet.agent.snapshots.criu.processes import Processes

                snapshots.processes = Processes(auth, job, pauses, listener)
            parts = (
                auth,
                metrics,
                activity,
                mounts,
                interpreter,
                processes,
                files,
                transfers,
                tunnels,
                snapshots,
                pauses,
                BuildHandlers(users, children, job.refusal),
            )
            routes = [route for part in parts for route in part.routes()]
            tasks.create_task(metrics.run(auth.initialised))
            start_interpreter = partial(_start_interpreter, interpreter, settings)
            if settings.preparation is None:
                await start_interpreter()
            else:
                preparer = Preparer(settings, auth, users, job, children, tasks, start_interpreter)
                snapshots.preparer = preparer
                routes += preparer.routes()
                await preparer.recover()
            await pauses.recover()
            async with serving(settings, auth, routes, snapshots.gate, activity, listener):
                on_listening()
                code = await _wait_for_the_end(settings.entrypoint, children)
            raise _Stopped
    except ExceptionGroup as group:
        if not isinstance(first := group.exceptions[0], _Stopped):
            raise first from None
    finally:
        await children.stop_all()
        await mounts.unpublish_all()
        # asyncio closes this descriptor before it lets go of signals, and a child may end in between.
        signal.set_wakeup_fd(-1)
    return code


async def _start_interpreter(interpreter: InterpreterHandlers, settings: Settings) -> None:
    interpreter.renew_default()
    if settings.warm_kernel:
        await interpreter.warm_up()


async def _wait_for_the_end(entrypoint: list[str], children: Children) -> int:
    """A container lasts as long as its entrypoint, and has its exit code."""
    loop = asyncio.get_running_loop()
    if not entrypoint:
        stop = asyncio.Event()
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, stop.set)
        await stop.wait()
        return 0
    child = children.start(entrypoint, env=container_environment())
    for number in (*STOP_SIGNALS, *OTHER_FORWARDED_SIGNALS):
        loop.add_signal_handler(number, _forward, child, number, children)
    code = await child.wait()
    return code if code >= 0 else 128 - code


def _forward(child: Child, number: int, children: Children) -> None:
    if number in STOP_SIGNALS and children.clock.is_stopped:
        number = signal.SIGKILL  # If it ran again, its volumes would move on from the saved files.
    if not child.exited.is_set():
        with suppress(ProcessLookupError):
            os.kill(child.pid, number)

"""One container of the process node: start, probe, restart, stop."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from sandfleet.devstack.node.child import Child
from sandfleet.devstack.node.environment import ConfigError, expand
from sandfleet.devstack.node.images import can_pull, pull_failure
from sandfleet.devstack.node.injection import with_local_agent
from sandfleet.devstack.node.logs import NoLog, RunLog
from sandfleet.devstack.node.probes import follow_readiness, until_started
from sandfleet.devstack.node.sandbox import firewall
from sandfleet.devstack.node.status import container_status, is_sidecar, terminated, timestamp
from sandfleet.devstack.node.termination import log_size, termination_message
from sandfleet.devstack.node.volumes import PodVolumes
from sandfleet.devstack.node.workspace import Launch, Workspace
from sandfleet.kube import Json

FIRST_BACKOFF_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 60.0
KILLED = 137


@dataclass(frozen=True, kw_only=True)
class PodContext:
    uid: str
    ip: str
    workspace: Workspace
    volumes: PodVolumes
    variables: Callable[[Json], Awaitable[dict[str, str]]]
    on_change: Callable[[], None]


def should_restart(policy: str, exit_code: int) -> bool:
    return policy == "Always" or (policy == "OnFailure" and exit_code != 0)


def _local(spec: Json) -> Json:
    """With the machine's own agent or firewall, since there is no image to take it from."""
    if firewall.is_firewall(spec):
        return spec | {"command": firewall.COMMAND, "args": []}
    return with_local_agent(spec)


class Container:
    def __init__(
        self, pod: PodContext, spec: Json, policy: str, *, is_step: bool, earlier: Json | None
    ) -> None:
        """A step is an init container that runs to its end. `earlier` is its status from a former node."""
        self._pod = pod
        self._spec = self._wanted = _local(spec)
        self._ran: Json | None = None  # The spec of the container that runs or ran last.
        self._policy = policy
        self.is_step = is_step
        self._state: Json = {"waiting": {"reason": "ContainerCreating"}}
        self._last_state: Json = {}
        self._ready = False
        self._started = False
        self.has_started = asyncio.Event()
        """Set when a run first passes its startup probe."""
        self._restarts = 0
        self._child: Child | None = None
        self._logs: list[RunLog] = []  # Of the last two runs.
        self._stopping = False
        self._interrupted = asyncio.Event()
        if earlier:
            self._resume(earlier)

    @property
    def exit_code(self) -> int | None:
        """Set once it has ended for good."""
        code: int | None = self._state.get("terminated", {}).get("exitCode")
        return code

    def status(self) -> Json:
        ready = self.exit_code == 0 if self.is_step else self._ready
        return container_status(
            self._pod.uid,
            self._ran or self._spec,
            self._state,
            ready=ready,
            restarts=self._restarts,
            last_state=self._last_state,
            started=self._started,
        )

    def log(self, *, previous: bool) -> RunLog:
        """As under a kubelet, while it waits to be restarted, its last run is the previous one too."""
        name, waiting = self._wanted["name"], self._state.get("waiting")
        if previous and not self._last_state:
            raise NoLog(f"container {name} has no previous run")
        if waiting and not self._last_state:
            raise NoLog(f"container {name} is waiting to start: {waiting['reason']}")
        runs_back = 2 if previous and not waiting else 1
        if len(self._logs) < runs_back:
            raise NoLog(f"that run was before the node restarted: see {self._pod.workspace.log_path(name)}")
        return self._logs[-runs_back]

    def update(self, spec: Json, grace_seconds: float) -> None:
        if spec["image"] != self._wanted["image"]:
            self._wanted = _local(spec)
            self._interrupt(grace_seconds)

    def stop(self, grace_seconds: float) -> None:
        self._stopping = True
        self._interrupt(grace_seconds)

    async def run(self) -> None:
        """Until it has ended for good or is stopped."""
        backoff = FIRST_BACKOFF_SECONDS
        while not self._stopping and self.exit_code is None:
            self._interrupted.clear()
            self._spec = self._wanted
            began = time.monotonic()
            await self._run_once()
            self._pod.on_change()
            if self._interrupted.is_set() or time.monotonic() - began > MAX_BACKOFF_SECONDS:
                backoff = FIRST_BACKOFF_SECONDS
            if self.exit_code is None:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._interrupted.wait(), backoff)
                backoff = min(backoff * 2, MAX_BACKOFF_SECONDS)

    async def _run_once(self) -> None:
        if not can_pull(self._spec["image"]):
            self._state = pull_failure(self._spec["image"])
            return
        log = self._pod.workspace.log_path(self._spec["name"])
        try:
            run_offset = log_size(log)
            if launch := await self._prepare():
                self._child = await Child.start(launch, log)
        except (ConfigError, OSError, ValueError, RecursionError) as error:  # The last, of a very deep path.
            reason = "CreateContainerConfigError" if isinstance(error, ConfigError) else "RunContainerError"
            self._state = {"waiting": {"reason": reason, "message": str(error)}}
            return
        self._logs = [*self._logs[-1:], RunLog(log, run_offset)]
        if not launch or not self._child:
            self._set_running()
            self._set_started(ready=True)
            if not self.is_step:
                await self._interrupted.wait()
            self._set_exited(0)
            return
        if self._interrupted.is_set():
            self._child.terminate(0)
        self._set_running()
        async with asyncio.TaskGroup() as tasks:
            watchers = [
                tasks.create_task(self._probe(launch)),
                tasks.create_task(self._end_if_lost(self._child)),
            ]
            exit_code = await self._child.wait()
            for watcher in watchers:
                watcher.cancel()
        self._child = None
        self._set_exited(exit_code, termination_message(self._spec, exit_code, log, run_offset))

    async def _probe(self, launch: Launch) -> None:
        new_socket = self._pod.workspace.new_socket
        if is_sidecar(self._spec):
            await until_started(self._spec, self._pod.ip, new_socket, launch)
        self._set_started(ready="readinessProbe" not in self._spec)
        await follow_readiness(self._spec, self._pod.ip, new_socket, launch, self._set_ready)

    async def _end_if_lost(self, child: Child) -> None:
        await self._pod.workspace.until_lost()
        child.terminate(0)

    async def _prepare(self) -> Launch | None:
        """None if there is nothing to run: the entry point is the image's, and there is no image."""
        spec = self._spec
        needs_variables = spec.get("command") or any("subPathExpr" in m for m in spec.get("volumeMounts", ()))
        variables = await self._pod.variables(spec) if needs_variables else {}
        mounts = await self._pod.volumes.mounts(spec, variables)
        self._pod.workspace.link(mounts)
        if not spec.get("command"):
            return None
        command = [expand(word, variables) for word in (*spec["command"], *spec.get("args", ()))]
        await self._pod.workspace.start()
        return self._pod.workspace.prepare(command, variables, spec.get("workingDir", ""), mounts)

    def _interrupt(self, grace_seconds: float) -> None:
        self._interrupted.set()
        if self._child:
            self._child.terminate(grace_seconds)

    def _set_running(self) -> None:
        if self._last_state:
            self._restarts += 1
        self._ran = self._spec
        self._state = {"running": {"startedAt": timestamp()}}
        self._started = False
        self._pod.on_change()

    def _set_started(self, *, ready: bool) -> None:
        self._started = True
        self._pod.workspace.note_started()
        self.has_started.set()
        self._set_ready(ready)

    def _set_ready(self, ready: bool) -> None:
        self._ready = ready
        self._pod.on_change()

    def _set_exited(self, exit_code: int, message: str = "") -> None:
        if self._logs:
            self._logs[-1].end = log_size(self._logs[-1].path)
        self._ready = False
        self._state = terminated(exit_code, self._state["running"]["startedAt"], message)
        new_image = self._wanted is not self._spec
        if not self._stopping and (new_image or should_restart(self._policy, exit_code)):
            self._last_state = self._state
            self._state = {"waiting": {"reason": "ContainerCreating" if new_image else "CrashLoopBackOff"}}

    def _resume(self, earlier: Json) -> None:
        self._restarts = earlier["restartCount"]
        self._state, self._last_state = earlier["state"], earlier.get("lastState", {})
        if "waiting" not in self._state or self._last_state:
            if earlier["image"] != self._wanted["image"]:  # It may have changed while no node ran.
                self._spec = self._wanted | {"image": earlier["image"]}
            self._ran = self._spec
        if "running" in self._state:
            self._set_exited(KILLED)  # Its process ended with the former node.

"""The process node: runs each pod's commands on this machine and reports what became of them."""

import asyncio
import logging
from dataclasses import replace
from pathlib import Path

from sandfleet.devstack.node.container import Container, PodContext
from sandfleet.devstack.node.environment import container_variables
from sandfleet.devstack.node.logs import NoLog, RunLog
from sandfleet.devstack.node.pod_ips import PodIps
from sandfleet.devstack.node.sandbox.firewall import RefusedFirewall, has_firewall, is_firewall
from sandfleet.devstack.node.sandbox.workspace import SandboxWorkspace, is_sandbox
from sandfleet.devstack.node.status import finish_deletion, is_sidecar, pod_status, write_status
from sandfleet.devstack.node.volumes import PodVolumes
from sandfleet.devstack.node.workspace import Host, Workspace
from sandfleet.kube import Json, Kube, KubeError, Rejected
from sandfleet.kube.resource import FINAL_PHASES

MAX_CONCURRENT_WRITES = 16
RETRY_SECONDS = 0.5

log = logging.getLogger(__name__)


class LocalPod:
    def __init__(
        self, kube: Kube, writes: asyncio.Semaphore, pod: Json, ip: str, workspace: Workspace, volumes: Path
    ) -> None:
        self._kube = kube
        self._writes = writes
        self._pod = pod
        self._ip = ip
        self._workspace = workspace
        self._changed = asyncio.Event()
        self._removed = False
        self._ended = False
        self._grace_seconds: int | None = None
        self._stopping = asyncio.Event()
        context = PodContext(
            uid=pod["metadata"]["uid"],
            ip=ip,
            workspace=workspace,
            volumes=PodVolumes(
                kube, pod, persistent=volumes, scratch=workspace.scratch_volumes, placed=workspace.volumes
            ),
            variables=lambda spec: container_variables(kube, self._pod, spec, ip),
            on_change=self._changed.set,
        )
        policy = pod["spec"]["restartPolicy"]
        step_policy = "Never" if policy == "Never" else "OnFailure"
        statuses = [
            *pod["status"].get("initContainerStatuses", ()),
            *pod["status"].get("containerStatuses", ()),
        ]
        earlier = {status["name"]: status for status in statuses}
        self._init = [
            Container(
                replace(context, workspace=workspace.firewall)
                if workspace.firewall and is_firewall(spec)
                else context,
                spec,
                "Always" if is_sidecar(spec) else step_policy,
                is_step=not is_sidecar(spec),
                earlier=earlier.get(spec["name"]),
            )
            for spec in pod["spec"].get("initContainers", ())
        ]
        self._main = [
            Container(context, spec, policy, is_step=False, earlier=earlier.get(spec["name"]))
            for spec in pod["spec"]["containers"]
        ]
        # Sidecars join these once the others have ended, as under a kubelet.
        self._stoppable = [*(container for container in self._init if container.is_step), *self._main]

    def update(self, pod: Json) -> None:
        if int(pod["metadata"]["resourceVersion"]) < int(self._pod["metadata"]["resourceVersion"]):
            return  # Older than what our own write returned.
        self._pod = pod
        grace_seconds = pod["spec"]["terminationGracePeriodSeconds"]
        if "deletionTimestamp" in pod["metadata"] or pod["status"].get("phase") in FINAL_PHASES:
            self._stop(pod["metadata"].get("deletionGracePeriodSeconds", grace_seconds))
        specs = [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]
        for container, spec in zip(self._init + self._main, specs, strict=True):
            container.update(spec, grace_seconds)
        self._changed.set()

    def container(self, namespace: str, pod: str, name: str) -> Container | None:
        """That container, if it is one of this Pod's."""
        metadata, spec = self._pod["metadata"], self._pod["spec"]
        if (metadata["namespace"], metadata["name"]) != (namespace, pod):
            return None
        names = [each["name"] for each in (*spec.get("initContainers", ()), *spec["containers"])]
        return dict(zip(names, self._init + self._main, strict=True)).get(name)

    def remove(self) -> None:
        self._removed = True
        self._stop(0)
        self._changed.set()

    async def run(self) -> None:
        """Until the pod's object and its processes are gone."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._run_containers())
            while not self._removed:
                await self._changed.wait()
                self._changed.clear()
                await self._report_or_retry()
        try:
            await asyncio.to_thread(self._workspace.remove)
        except OSError as error:
            log.warning("Cannot remove the files of pod %s: %s", self._pod["metadata"]["name"], error)

    def _stop(self, grace_seconds: int) -> None:
        if self._grace_seconds is None or grace_seconds < self._grace_seconds:
            self._grace_seconds = grace_seconds
            self._stopping.set()
            for container in self._stoppable:
                container.stop(grace_seconds)

    async def _run_containers(self) -> None:
        try:
            async with asyncio.TaskGroup() as sidecars:
                if await self._initialise(sidecars):
                    async with asyncio.TaskGroup() as tasks:
                        for container in self._main:
                            tasks.create_task(container.run())
                self._stoppable = self._init
                own_grace = self._pod["spec"]["terminationGracePeriodSeconds"]
                for container in self._init:
                    container.stop(own_grace if self._grace_seconds is None else self._grace_seconds)
        finally:
            await self._workspace.stop()
        self._ended = True
        self._changed.set()

    async def _initialise(self, sidecars: asyncio.TaskGroup) -> bool:
        """Whether the Pod's own containers may start."""
        for container in self._init:
            if container.is_step:
                await container.run()
                if container.exit_code != 0:
                    return False
            elif not self._stopping.is_set():
                sidecars.create_task(container.run())
                waits = [
                    sidecars.create_task(event.wait()) for event in (container.has_started, self._stopping)
                ]
                await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                for wait in waits:
                    wait.cancel()
        return not self._stopping.is_set()

    async def _report(self) -> None:
        pod = self._pod
        if self._removed:
            return
        if "deletionTimestamp" in pod["metadata"]:
            if not self._ended:
                return
            await finish_deletion(self._kube, pod)
            if not pod["metadata"].get("finalizers"):
                return  # Nobody could read a last status.
        if pod["status"].get("phase") in FINAL_PHASES:
            return
        init, main = ([container.status() for container in group] for group in (self._init, self._main))
        status = pod_status(pod, self._ip, init, main)
        differs = any(pod["status"].get(field) != value for field, value in status.items())
        if differs and (written := await write_status(self._kube, pod, status)):
            self._pod = max(written, self._pod, key=lambda each: int(each["metadata"]["resourceVersion"]))

    async def _report_or_retry(self) -> None:
        try:
            async with self._writes:
                await self._report()
        except Rejected as error:
            log.error("The status of pod %s was refused: %s", self._pod["metadata"]["name"], error)
        except KubeError:
            await asyncio.sleep(RETRY_SECONDS)
            self._changed.set()


class ProcessPods:
    def __init__(self, kube: Kube, ips: PodIps, host: Host, volumes: Path) -> None:
        self._kube = kube
        self._ips = ips
        self._host = host
        self._volumes = volumes
        self._writes = asyncio.Semaphore(MAX_CONCURRENT_WRITES)
        self._pods: dict[str, LocalPod] = {}
        self._new: asyncio.Queue[tuple[str, LocalPod]] = asyncio.Queue()  # Bounded by the pods' addresses.

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(self._run_pod(*await self._new.get()))

    def update(self, pod: Json) -> None:
        uid = pod["metadata"]["uid"]
        if uid not in self._pods:
            if not (ip := self._ips.assign(uid)):
                log.error("No address is left for pod %s", pod["metadata"]["name"])
                return
            workspace = (
                SandboxWorkspace(self._host, pod, ip) if is_sandbox(pod) else Workspace(self._host, pod)
            )
            if has_firewall(pod) and not workspace.firewall:
                workspace.firewall = RefusedFirewall(self._host, pod)
            self._pods[uid] = LocalPod(self._kube, self._writes, pod, ip, workspace, self._volumes)
            self._new.put_nowait((uid, self._pods[uid]))
        self._pods[uid].update(pod)

    def remove(self, uid: str) -> None:
        if pod := self._pods.pop(uid, None):
            pod.remove()
        else:  # It was deleted while no node ran.
            asyncio.get_running_loop().run_in_executor(None, self._host.remove_pod, uid)

    def find_log(self, namespace: str, pod: str, container: str, previous: bool) -> RunLog:
        for each in self._pods.values():
            if found := each.container(namespace, pod, container):
                return found.log(previous=previous)
        raise NoLog(f"the node runs no container {container} of Pod {namespace}/{pod}")

    def reassert(self) -> None:
        """Nothing is left to do: each pod corrects its status as soon as it sees it changed."""

    async def _run_pod(self, uid: str, pod: LocalPod) -> None:
        try:
            await pod.run()
        except Exception:  # So that no pod ends the node, and with it all the others.
            log.exception("Gave up on the pod with the UID %s", uid)
        self._ips.release(uid)

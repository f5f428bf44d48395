"""Reconciles one Sandbox with the Pod of the same name."""

import contextlib
import time

from pydantic import Field

from sandfleet.kube import Conflict, Denied, Forbidden, Key, KubeError, NotFound, Rejected
from sandfleet.kube.resource import PODS
from sandfleet.pod_keeper.pods import Pod, pod_for
from sandfleet.pod_keeper.status import POD_LOST, KeptSandbox, Observation, observe, status_patch
from sandfleet.resources import names
from sandfleet.resources.sandbox import FINAL_PHASES, POD_CREATE_FAILED
from sandfleet.resources.templates import InvalidSpec, MissingTemplate, fetch_template
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.settings import KubeSettings

# We add none, but an object exported from OpenKruise Agents brings this one along.
KRUISE_FINALIZER = f"{names.GROUP}/sandbox"


class PodKeeperSettings(KubeSettings):
    workers: int = Field(default=16, ge=1, le=512)
    """Sandboxes that are reconciled at once, in each cluster."""


class Blocked(KubeError):
    """The Pod cannot be made yet. The Sandbox says why, and the key is retried."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class PodKeeper:
    def __init__(self, runtime: Runtime[PodKeeperSettings]) -> None:
        self._runtime = runtime
        self._sandboxes = runtime.cache(names.SANDBOXES, KeptSandbox.read)
        self._pods = runtime.cache(PODS, Pod.read, labels=names.SANDBOX_ID_LABEL)
        self.loop = runtime.reconciler(
            self._reconcile,
            keys=lambda: {*self._sandboxes.keys(), *self._pods.keys()},
            workers=runtime.settings.workers,
        )
        self._sandboxes.on_change(self._on_change)
        self._pods.on_change(self._on_change)

    def _on_change(self, old: KeptSandbox | Pod | None, new: KeptSandbox | Pod | None) -> None:
        if changed := new or old:
            self.loop.enqueue(changed.key)

    async def _reconcile(self, key: Key) -> float | None:
        sandbox = self._sandboxes.get(key)
        await self._remove_pod_without_sandbox(key)
        if sandbox is None or sandbox is not self._sandboxes.get(key):
            return None  # If it has changed, the key is queued again.
        if sandbox.deleting:
            await self._release_finalizer(sandbox)
            return None
        if sandbox.expired(time.time()):
            if await self._sandboxes.remove(sandbox):
                self._emit(sandbox, "sandbox_expired", "deleted at its shutdownTime", "expired")
            return None
        if sandbox.phase not in FINAL_PHASES:
            try:
                await self._report(sandbox, await self._observe(sandbox))
            except Blocked as blocked:
                await self._report(sandbox, Observation("Pending", blocked.reason, str(blocked)))
                raise
        return sandbox.shutdown_at

    async def _remove_pod_without_sandbox(self, key: Key) -> None:
        """The garbage collector would too, but at 20 a second, and only once it knows our CRD."""
        pod = self._pods.get(key)
        if pod is None or pod.deleting or not pod.labelled or pod.sandbox_uid is None:
            return

        def is_wanted_by(sandbox: KeptSandbox | None) -> bool:
            # Whether a Sandbox that is being deleted keeps its Pod is the garbage collector's to say.
            dying = sandbox and sandbox.deleting and "orphan" not in sandbox.finalizers
            return sandbox is not None and sandbox.uid == pod.sandbox_uid and not dying

        if not is_wanted_by(self._sandboxes.get(key)) and not is_wanted_by(
            await self._sandboxes.confirm(key)
        ):
            await self._pods.remove(pod)

    async def _release_finalizer(self, sandbox: KeptSandbox) -> None:
        pod = self._pods.get(sandbox.key)
        if KRUISE_FINALIZER in sandbox.finalizers and not (pod and pod.sandbox_uid == sandbox.uid):
            others = [finalizer for finalizer in sandbox.finalizers if finalizer != KRUISE_FINALIZER]
            patch = {"metadata": {"resourceVersion": str(sandbox.version), "finalizers": others}}
            with contextlib.suppress(NotFound):
                await self._runtime.kube(sandbox.key.cluster).patch(names.SANDBOXES, *sandbox.key[1:], patch)

    async def _observe(self, sandbox: KeptSandbox) -> Observation | None:
        pod = self._pods.get(sandbox.key)
        if pod is None and sandbox.pod_uid is None:
            try:
                return await self._create_pod(sandbox)
            except Conflict:
                pass
        if pod is None or pod.sandbox_uid != sandbox.uid or sandbox.pod_uid not in (None, pod.uid):
            pod = await self._fetch_pod(sandbox)
        if pod and pod.sandbox_uid == sandbox.uid:
            return observe(sandbox, pod)
        if sandbox.pod_uid:
            return POD_LOST
        raise Blocked("PodNameTaken", f"a Pod named {sandbox.key.name} exists that is not this Sandbox's")

    async def _fetch_pod(self, sandbox: KeptSandbox) -> Pod | None:
        cluster, namespace, name = sandbox.key
        kube = self._runtime.kube(cluster)
        obj = await kube.get(PODS, namespace, name)
        if obj is None:
            return None
        pod = Pod.read(cluster, obj)
        if pod.labelled:
            self._pods.remember(cluster, obj)
        elif pod.sandbox_uid == sandbox.uid:
            # Without the label the watcher cannot see it.
            meta = {"resourceVersion": str(pod.version), "labels": {names.SANDBOX_ID_LABEL: sandbox.id}}
            await kube.patch(PODS, namespace, name, {"metadata": meta})
        return pod

    async def _create_pod(self, sandbox: KeptSandbox) -> Observation | None:
        """Reads the Sandbox first: the cache holds no templates, and may not know that a Pod has run."""
        cluster, namespace, _ = sandbox.key
        kube = self._runtime.kube(cluster)
        whole = await self._sandboxes.fetch(sandbox.key)
        if whole is None or int(whole["metadata"]["resourceVersion"]) != sandbox.version:
            return None
        try:
            pod = await kube.create(
                PODS, pod_for(sandbox, await fetch_template(kube, namespace, whole["spec"]))
            )
        except MissingTemplate as error:
            raise Blocked("TemplateNotFound", str(error)) from error
        except (InvalidSpec, Rejected) as error:
            return Observation("Failed", "InvalidTemplate", str(error))
        except (Forbidden, Denied) as error:
            raise Blocked(POD_CREATE_FAILED, str(error)) from error
        return observe(sandbox, self._pods.remember(cluster, pod))

    async def _report(self, sandbox: KeptSandbox, seen: Observation | None) -> None:
        patch = seen and status_patch(sandbox, seen, time.time())
        if not seen or not patch or not await self._sandboxes.write_status(sandbox, patch):
            return
        if seen.phase in FINAL_PHASES:
            self._emit(sandbox, "sandbox_ended", f"ended: {seen.message}", seen.reason)
        elif seen.ready and not sandbox.ready:
            self._emit(sandbox, "sandbox_ready", "is ready", seen.reason)
        elif not seen.ready and (sandbox.ready or (seen.message and seen.reason != sandbox.reason)):
            self._emit(
                sandbox, "sandbox_not_ready", f"is not ready: {seen.message or seen.reason}", seen.reason
            )

    def _emit(self, sandbox: KeptSandbox, kind: str, what: str, reason: str) -> None:
        self._runtime.events.emit(kind, f"{sandbox.key.name} {what}", reason=reason, **sandbox.about())

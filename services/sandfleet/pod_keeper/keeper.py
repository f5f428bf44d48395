"""Reconciles one Sandbox with its Pod."""

from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from sandfleet import tracing
from sandfleet.kube import HUB, Conflict, Forbidden, Json, Key, Kube, Rejected, clock
from sandfleet.kube.client import STRATEGIC_PATCH
from sandfleet.kube.resource import FINAL_PHASES, PODS
from sandfleet.pod_keeper.canary.controller import Canary
from sandfleet.pod_keeper.deadlines import Deadlines, Emit, next_deadline
from sandfleet.pod_keeper.errors import Blocked
from sandfleet.pod_keeper.firewall.boundary import Boundaries
from sandfleet.pod_keeper.firewall.status import firewall_status
from sandfleet.pod_keeper.images import image_patch
from sandfleet.pod_keeper.leaving_nodes import NODE_LEAVING, LeavingNodes
from sandfleet.pod_keeper.network import NetworkPolicies
from sandfleet.pod_keeper.orphans import COLLECTOR_SECONDS, Orphans
from sandfleet.pod_keeper.pauses import (
    after_loss,
    after_resume,
    must_free_pod,
    pin_patch,
    would_lose_everything,
)
from sandfleet.pod_keeper.pod_creator import PodCreator
from sandfleet.pod_keeper.pods import Pod
from sandfleet.pod_keeper.runtime_refusals import RuntimeRefusals, next_check
from sandfleet.pod_keeper.status import (
    AT_REST,
    PAUSE_REFUSED,
    PAUSING,
    RESUMING,
    KeptSandbox,
    Observation,
    during_pause,
    lost,
    observe,
    status_patch,
)
from sandfleet.pod_keeper.status_events import event_for
from sandfleet.pod_keeper.warm_pods import WarmPods
from sandfleet.resources import names
from sandfleet.resources.sandboxes.sandbox import (
    PAUSED,
    POD_CREATE_FAILED,
    START_FAILED,
    end_reason_for,
)
from sandfleet.resources.sandboxes.traces import trace_of
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.controller.reconciler import earliest
from sandfleet.runtime.signals import Signal

# We add none, but an object exported from OpenKruise Agents brings this one along.
KRUISE_FINALIZER = f"{names.GROUP}/sandbox"
# How long a Pod that never ran stays before another is tried, so that refusals cause no storm.
REFUSED_POD_SECONDS = 5


class PodKeeper:
    def __init__(
        self,
        kube: Callable[[str], Kube],
        sandboxes: Cache[KeptSandbox],
        pods: Cache[Pod],
        creator: PodCreator,
        deadlines: Deadlines,
        leaving_nodes: LeavingNodes,
        warm_pods: WarmPods,
        network_policies: NetworkPolicies,
        canary: Canary,
        boundaries: Boundaries,
        emit: Emit,
    ) -> None:
        self._kube = kube
        self._sandboxes = sandboxes
        self._pods = pods
        self._creator = creator
        self._deadlines = deadlines
        self._leaving_nodes = leaving_nodes
        self._warm_pods = warm_pods
        self._network_policies = network_policies
        self._canary = canary
        self._boundaries = boundaries
        self._emit = emit
        self._refusals = RuntimeRefusals(kube)
        self.due: Signal[[Key]] = Signal()
        self.due_within: Signal[[Key, float]] = Signal()
        self._orphans = Orphans(sandboxes, pods)
        self._last_seen: dict[Key, Pod] = {}
        """Pods that vanished before their Sandbox was told. At most one for each Sandbox."""

    def check_members(self) -> None:
        for sandbox in self._sandboxes.values():
            if sandbox.key.cluster != HUB:
                self.due.emit(sandbox.key)

    def on_sandbox_change(self, old: KeptSandbox | None, new: KeptSandbox | None) -> None:
        if changed := new or old:
            if new is None or new.pod_uid is None:
                self._last_seen.pop(changed.key, None)
            if new is None and not changed.pod_name:
                self._orphans.note_deletion(changed.key)
                self.due_within.emit(changed.key, COLLECTOR_SECONDS)
            else:
                self.due.emit(changed.key)
        if old and (old.pod_name or (new and new.pod_name)):
            self.due.emit(old.pod_key)  # That Pod, or its donor, may be left over now.

    def on_pod_change(self, old: Pod | None, new: Pod | None) -> None:
        if changed := new or old:
            sandbox = self._sandboxes.get(changed.sandbox_key)
            if new is None and sandbox and sandbox.pod_uid == changed.uid:
                self._last_seen[sandbox.key] = changed
            # A Pod that is going, and is in no Sandbox's way, leaves nothing to do.
            if sandbox or (new and not new.deleting) or changed.key != changed.sandbox_key:
                self.due.emit(changed.sandbox_key)
                self.due.emit(changed.key)

    async def reconcile(self, key: Key) -> float | None:
        sandbox = self._sandboxes.get(key)
        if sandbox is None and (until := self._orphans.left_to_collector_until(key)):
            return until
        with tracing.child("reconcile", trace_of(sandbox, clock.now())):
            return await self._reconcile(key, sandbox)

    async def _reconcile(self, key: Key, sandbox: KeptSandbox | None) -> float | None:
        await self._orphans.remove(key)
        if sandbox is None or sandbox is not self._sandboxes.get(key):
            return None  # If it has changed, the key is queued again.
        if sandbox.deleting:
            await self._release_finalizer(sandbox)
            return None
        if sandbox.recipient and not sandbox.locked:
            return await self._warm_pods.retire(sandbox)
        deadline = next_deadline(sandbox)
        if deadline is not None and deadline <= clock.now():
            if await self._deadlines.enforce(sandbox, deadline):
                return None
            deadline = None
        if sandbox.phase in FINAL_PHASES:
            return deadline
        if patch := after_resume(sandbox):
            await self._sandboxes.write(sandbox, patch)
            return None
        try:
            await self._report(sandbox, await self._run_or_stop(sandbox))
        except Blocked as blocked:
            await self._report(sandbox, Observation(sandbox.starting_phase, blocked.reason, str(blocked)))
            raise
        # Mends a policy that was changed or came later than its Pods. Last, so that it holds no status up.
        await self._network_policies.ensure(self._kube(key.cluster), key.cluster, key.namespace)
        return earliest(deadline, next_check(self._pods.get(sandbox.pod_key)))

    async def _release_finalizer(self, sandbox: KeptSandbox) -> None:
        pod = self._pods.get(sandbox.pod_key)
        if KRUISE_FINALIZER in sandbox.finalizers and not (pod and pod.sandbox_uid == sandbox.uid):
            others = [finalizer for finalizer in sandbox.finalizers if finalizer != KRUISE_FINALIZER]
            await self._sandboxes.write(sandbox, {"metadata": {"finalizers": others}})

    async def _run_or_stop(self, sandbox: KeptSandbox) -> Observation | None:
        """The status lets go of a Pod before that is deleted, so that its end is not taken for a loss."""
        if sandbox.phase == "Paused" and not sandbox.is_frozen:
            return await self._stop(sandbox)
        if must_free_pod(sandbox):
            return PAUSING
        refusal = None
        if sandbox.pause_asked and not (sandbox.active_pause or sandbox.saves_on_pause):
            if sandbox.pause_refusal:
                refusal = f"it is not paused: it {sandbox.pause_refusal}"
            elif await would_lose_everything(self._kube(sandbox.key.cluster), sandbox):
                refusal = PAUSE_REFUSED
            else:
                return PAUSING
        if (seen := await self._run(sandbox)) is None:
            return None
        if patch := after_loss(sandbox, seen, clock.now()):
            return await self._keep_after_loss(sandbox, patch)
        seen = await self._canary.added_to(seen, sandbox)
        return (
            seen
            if seen.phase in FINAL_PHASES
            else replace(during_pause(sandbox, seen), pause_refused=refusal)
        )

    async def _keep_after_loss(self, sandbox: KeptSandbox, patch: Json) -> Observation | None:
        if kept := await self._sandboxes.write(sandbox, patch):
            kind = "resume_failed" if sandbox.awaits_restore else "state_lost"
            reason = kept.loss.reason if kept.loss and not sandbox.awaits_restore else None
            self._emit(kept, kind, f"is paused: {kept.explanation or 'it has lost its memory'}", reason)
        return None

    async def _stop(self, sandbox: KeptSandbox) -> Observation | None:
        """A pause that has begun is completed, even if it has been called off since."""
        if sandbox.paused and sandbox.reason == PAUSED and self._pods.get(sandbox.pod_key) is None:
            return AT_REST
        pod = await self._fetch_pod(sandbox)
        if pod is None or pod.sandbox_uid != sandbox.uid:
            return AT_REST if sandbox.paused else RESUMING
        # A lost node never confirms the end. With volumes that is awaited, so that none has two writers.
        is_stranded = end_reason_for(pod.reason) == "node_lost" and sandbox.saved and not sandbox.has_volumes
        if not pod.deleting or is_stranded:
            current = await self._sandboxes.get_live(sandbox.key)
            if current is None or current.version != sandbox.version:
                return None  # This may be the Pod of a resume that the cache has yet to show.
            await self._pods.remove(pod, unchanged=False, grace_seconds=0 if is_stranded else None)
        return PAUSING

    async def _run(self, sandbox: KeptSandbox) -> Observation | None:
        if (
            sandbox.phase == "Resuming"
            and sandbox.pod_uid is None
            and not await self._warm_pods.offer(sandbox)
        ):
            return None
        pod = self._pods.get(sandbox.pod_key)
        if pod and sandbox.phase == "Resuming" and sandbox.pod_uid is None:
            pod = await self._fetch_pod(sandbox)  # The cache may still hold the one from before the pause.
        if pod is None and sandbox.pod_uid is None and sandbox.pod_name is None:
            try:
                return await self._creator.create(sandbox)
            except Conflict:
                pass
        if pod is None or pod.sandbox_uid != sandbox.uid or sandbox.pod_uid not in (None, pod.uid):
            pod = await self._fetch_pod(sandbox)
        if pod and pod.sandbox_uid == sandbox.uid:
            if sandbox.pause and sandbox.pause.frees_pod and sandbox.pause.pod_uid == pod.uid:
                return PAUSING
            if patch := pin_patch(sandbox, pod):
                await self._sandboxes.write(sandbox, patch)
                return None
            if sandbox.phase == "Resuming" and sandbox.pod_uid is None and _never_ran(pod):
                await self._try_another_pod(pod)
            if why := await self._leaving_nodes.why_given_up(sandbox, pod):
                return await self._give_up(sandbox, why)
            if _needs_new_images(sandbox, pod) and not (sandbox.pause or sandbox.paused):
                return await self._change_images(sandbox, pod)
            return await self._refusals.added_to(observe(sandbox, pod), pod)
        if sandbox.pod_uid:
            return lost(self._last_seen.get(sandbox.key))
        raise Blocked("PodNameTaken", f"a Pod named {sandbox.pod_key.name} exists that is not this Sandbox's")

    async def _try_another_pod(self, pod: Pod) -> NoReturn:
        """A node may refuse a Pod, which must not cost a paused sandbox its volumes."""
        if not pod.deleting and clock.now() - pod.created_at >= REFUSED_POD_SECONDS:
            await self._pods.remove(pod, unchanged=False)
        raise Blocked(
            POD_CREATE_FAILED, f"its new Pod ended before it ran: {pod.message or 'it was deleted'}"
        )

    async def _give_up(self, sandbox: KeptSandbox, why: str) -> Observation | None:
        """Either write is guarded by the version, and so loses to a hand-over."""
        if sandbox.locked or not sandbox.ready:
            # Its claim takes another, or its pool backs off: the next Pod may well land on that node too.
            return Observation("Failed", NODE_LEAVING, why)
        if await self._sandboxes.remove(sandbox):
            self._emit(sandbox, "stock_moved", f"was deleted, to be replaced elsewhere: {why}", NODE_LEAVING)
        return None

    async def _change_images(self, sandbox: KeptSandbox, pod: Pod) -> Observation | None:
        # Our Sandbox may be older than the one that another leader has acted on.
        current = await self._sandboxes.get_live(sandbox.key)
        if current is None or current.version != sandbox.version:
            return None
        patch = image_patch(pod.applied, pod.container_ids, sandbox.wanted_images)
        try:
            changed = await self._pods.write(pod, patch, content_type=STRATEGIC_PATCH)
        except (Rejected, Forbidden) as error:
            seen = observe(sandbox, pod)
            return Observation(seen.phase, START_FAILED, f"its new image was refused: {error}", seen.pod)
        if changed:
            self._emit(sandbox, "sandbox_updating", f"changes to {', '.join(sandbox.images)}", None)
        return observe(sandbox, changed) if changed else None

    async def _fetch_pod(self, sandbox: KeptSandbox) -> Pod | None:
        cluster, namespace, name = sandbox.pod_key
        kube = self._kube(cluster)
        obj = await kube.get(PODS, namespace, name)
        if obj is None:
            return None
        pod = Pod.read(cluster, obj)
        if pod.labelled:
            self._pods.apply_response(cluster, obj)
        elif pod.sandbox_uid == sandbox.uid:
            # Without the label the watcher cannot see it.
            labelled = {"metadata": {"labels": {names.SANDBOX_ID_LABEL: sandbox.id}}}
            await kube.patch(PODS, namespace, name, labelled, version=pod.version)
        return pod

    async def _report(self, sandbox: KeptSandbox, seen: Observation | None) -> None:
        if seen is None:
            return
        firewall = await firewall_status(sandbox, seen, self._pods.get(sandbox.pod_key), self._boundaries)
        patch = status_patch(sandbox, seen, clock.now(), firewall)
        if (
            patch
            and await self._sandboxes.write_status(sandbox, patch)
            and (event := event_for(sandbox, seen))
        ):
            self._emit(sandbox, *event)


def _needs_new_images(sandbox: KeptSandbox, pod: Pod) -> bool:
    # While the kubelet is creating the first containers, a container's id would not tell which image it has.
    is_settled = pod.phase == "Running" or (pod.phase == "Pending" and bool(pod.reason))
    wanted = sandbox.wanted_images
    return is_settled and not pod.deleting and pod.applied.in_place_of(wanted) != list(wanted.values())


def _never_ran(pod: Pod) -> bool:
    return (pod.deleting or pod.phase == "Failed") and not any(pod.container_ids.values())

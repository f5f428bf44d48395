"""Gives a resuming sandbox the ready Pod of a warm one, its *donor*.

Each step is one guarded write, and the objects alone say which is next, so any leader can go on:

1. The sandbox's status names the donor's Pod.
2. The donor leaves its pool, and names the sandbox. Of this write and a claim's lock, only one can land (G1).
3. The Pod gets the sandbox as its owner, and the sandbox's labels.
4. The donor is deleted. Before step 3 that would take the Pod along, so it waits while the Pod is named.
"""

import structlog

from sandfleet.kube import Denied, Forbidden, Key, Rejected, WebhookFailed, clock
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.pod_keeper.deadlines import Emit
from sandfleet.pod_keeper.donors import can_donate, needed_revision, pod_patch, take_patch
from sandfleet.pod_keeper.leaving_nodes import LeavingNodes
from sandfleet.pod_keeper.pods import Pod
from sandfleet.pod_keeper.status import KeptSandbox
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import Signal

DONOR_RECHECK_SECONDS = 2

log = structlog.get_logger()


class WarmPods:
    def __init__(
        self, sandboxes: Cache[KeptSandbox], pods: Cache[Pod], leaving_nodes: LeavingNodes, emit: Emit
    ) -> None:
        self._sandboxes = sandboxes
        self._pods = pods
        self._leaving_nodes = leaving_nodes
        self._emit = emit
        self._stock = sandboxes.index(lambda each: _pool_of(each) if each.warm_pool_id else None)
        self._named = sandboxes.index(lambda each: each.pod_key if each.pod_name else None)
        self._being_named: set[Key] = set()
        """With `_named`, this keeps a burst of resumes from all reaching for one donor."""
        self._refused: set[str] = set()
        """The UIDs of those that start cold in this resume, or each try would cost the pool a sandbox."""
        self.due: Signal[[Key]] = Signal()

    def on_sandbox_change(self, old: KeptSandbox | None, new: KeptSandbox | None) -> None:
        if old and not (new and new.uid == old.uid and new.phase == "Resuming"):
            self._refused.discard(old.uid)

    async def offer(self, sandbox: KeptSandbox) -> bool:
        """For one that resumes, and is tied to no Pod yet. False if its key has been queued again.

        After True, the Pod that it names is either its own, or is to be created.
        """
        if sandbox.pod_name is None:
            own = self._pods.get(sandbox.key)
            if (own and not own.deleting) or not self._may_use_stock(sandbox):
                return True
        whole = await self._sandboxes.get_live_json(sandbox.key)
        if whole is None or int(whole["metadata"]["resourceVersion"]) != sandbox.version:
            return False
        revision = needed_revision(whole["spec"])
        if sandbox.pod_name and await self._obtain(sandbox, revision):
            return True
        return await self._name_next_pod(sandbox, revision)

    async def retire(self, donor: KeptSandbox) -> float | None:
        """Deletes a donor whose Pod has moved, or never will."""
        assert donor.recipient
        pod = self._pods.get(donor.key)
        if pod is None or pod.sandbox_uid == donor.uid:
            found = await self._sandboxes.get_live(donor.key._replace(name=donor.recipient.name))
            if found and found.uid == donor.recipient.uid and _awaits(found, donor.key):
                return clock.now() + DONOR_RECHECK_SECONDS
        await self._sandboxes.remove(donor)
        return None

    def _may_use_stock(self, sandbox: KeptSandbox) -> bool:
        if sandbox.awaits_restore and sandbox.preparation and sandbox.preparation.changes_files:
            return False
        is_allowed = sandbox.locked and not sandbox.has_volumes and sandbox.uid not in self._refused
        return is_allowed and self._stock.count(_pool_of(sandbox)) > 0

    def _qualifies(self, donor: KeptSandbox, sandbox: KeptSandbox, revision: str | None) -> bool:
        pod = self._pods.get(donor.key)
        return (
            pod is not None
            and can_donate(donor, pod, sandbox, revision, clock.now())
            and not self._leaving_nodes.may_be_leaving(pod)
        )

    async def _name_next_pod(self, sandbox: KeptSandbox, revision: str | None) -> bool:
        """A donor's, or else its own. The newest donor is the one that claims are the least likely to try."""
        stock = self._stock[_pool_of(sandbox)] if self._may_use_stock(sandbox) else []
        free = (
            each.key
            for each in reversed(stock)
            if each.key not in self._being_named
            and all(other is sandbox for other in self._named[each.key])
            and self._qualifies(each, sandbox, revision)
        )
        chosen = next(free, sandbox.key)
        if chosen == sandbox.key and sandbox.pod_name is None:
            return True
        status = {"podName": None if chosen == sandbox.key else chosen.name}
        self._being_named.add(chosen)
        try:
            written = await self._sandboxes.write(sandbox, {"status": status}, subresource="status")
        finally:
            self._being_named.discard(chosen)
        if written and written.pod_key != chosen:  # The CRD is older than this field.
            self._refused.add(sandbox.uid)
        self.due.emit(sandbox.key)
        return False

    async def _obtain(self, sandbox: KeptSandbox, revision: str | None) -> bool:
        """Whether the Pod that it names is its own by now, and fit to run it."""
        pod = await self._pods.get_live(sandbox.pod_key)
        if pod is None or pod.deleting or pod.phase in FINAL_PHASES:
            return False
        if pod.sandbox_uid == sandbox.uid:
            return True
        try:
            donor = await self._take_donor(sandbox, revision)
            if donor is None or (pod.uid, pod.sandbox_uid) != (donor.pod_uid, donor.uid):
                return False
            return await self._move(pod, sandbox)
        except (Denied, Forbidden, Rejected, WebhookFailed) as error:
            log.warning("cannot resume into a warm pod", sandbox=str(sandbox.key), error=str(error))
            self._refused.add(sandbox.uid)
            return False

    async def _take_donor(self, sandbox: KeptSandbox, revision: str | None) -> KeptSandbox | None:
        donor = await self._sandboxes.get_live(sandbox.pod_key)
        if donor is None or donor.deleting:
            return None
        if donor.recipient:
            return donor if donor.recipient.uid == sandbox.uid else None
        if not self._qualifies(donor, sandbox, revision):
            return None
        return await self._sandboxes.write(donor, take_patch(sandbox))

    async def _move(self, pod: Pod, sandbox: KeptSandbox) -> bool:
        """A report from its kubelet may come between, which is no reason to give a taken donor up."""
        while not await self._pods.write(pod, pod_patch(sandbox, pod)):
            now = await self._pods.get_live(pod.key)
            if now is None or now.deleting or (now.uid, now.sandbox_uid) != (pod.uid, pod.sandbox_uid):
                return now is not None and not now.deleting and now.sandbox_uid == sandbox.uid
            pod = now
        self._emit(sandbox, "warm_pod_taken", f"resumes in the Pod of the warm sandbox {pod.key.name}", None)
        return True


def _pool_of(sandbox: KeptSandbox) -> Key:
    return sandbox.key._replace(name=sandbox.pool)


def _awaits(sandbox: KeptSandbox, pod: Key) -> bool:
    is_over = sandbox.deleting or sandbox.phase in FINAL_PHASES
    return sandbox.pod_key == pod and sandbox.pod_uid is None and not is_over

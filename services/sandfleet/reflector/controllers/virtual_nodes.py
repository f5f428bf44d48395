"""Shows each opened member in the hub as a tainted Node, so that the hub's own scheduler places pods."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime

from sandfleet.kube import HUB, Conflict, Json, Key, NotFound
from sandfleet.kube.resource import LEASES, NODES
from sandfleet.reflector import metrics
from sandfleet.reflector.fields import differing, new_object
from sandfleet.reflector.model.capacity import ARCH_LABEL, Capacity, RealNode, Usage, capacity_of
from sandfleet.reflector.model.items import Item
from sandfleet.reflector.model.member_options import MemberOptions
from sandfleet.reflector.model.node_status import UNREACHABLE, status_fields
from sandfleet.reflector.model.offloading_status import takes_pods_of
from sandfleet.reflector.state.links import NODE
from sandfleet.reflector.state.reflector_state import ReflectorState
from sandfleet.resources import conditions
from sandfleet.resources.fleet.members import Member
from sandfleet.resources.fleet.offloading import (
    NAMESPACE_LABEL_PREFIX,
    TAINT,
    Offloading,
    namespace_label,
    node_labels,
    node_name,
)
from sandfleet.resources.fleet.origin import Origin, marked
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import Signal

# One failed probe may be chance.
FAILURES_TO_REPORT = 2
RENEW_SECONDS = 10
LEASE_SECONDS = 40
LOADING_RECHECK_SECONDS = 0.25
WAITING = "WaitingForMember"
CLOSED_TAINT = {"key": "sandfleet.io/closed", "effect": "NoSchedule"}


class VirtualNodeController:
    """Each key is that of a PediaCluster."""

    def __init__(self, state: ReflectorState, real: Cache[RealNode], usage: Cache[Usage]) -> None:
        self.due: Signal[[Key]] = Signal()
        self._state = state
        self._links = state.links
        self._renewed_at: dict[str, float] = {}
        self._real = real
        self._usage = usage
        self._real_in = real.index(lambda node: node.key.cluster)
        self._usage_in = usage.index(lambda pod: pod.key.cluster if pod.requests else None)

    def keys(self) -> Iterable[Key]:
        shown = (node.origin.member for node in self._links.nodes.values() if node.origin)
        return [Key(HUB, "", name) for name in {*self._links.in_use(), *shown}]

    def forget(self) -> None:
        self._renewed_at.clear()

    def on_node_change(self, old: Item | None, new: Item | None) -> None:
        if (changed := old or new) and changed.origin:
            self.due.emit(Key(HUB, "", changed.origin.member))

    def on_offloading_change(self, old: Offloading | None, new: Offloading | None) -> None:
        for member in self._links.members.all():
            if bool(old and takes_pods_of(old, member)) != bool(new and takes_pods_of(new, member)):
                self.due.emit(member.key)

    async def reconcile(self, key: Key) -> float | None:
        member = self._links.members.get(key.name)
        if not member or not self._links.is_in_use(member):
            await self._remove(key)
            return None
        await self._renew_lease(member.name)
        is_settled = await self._update_node(member)
        pause = min(self._state.settings.probe_seconds, RENEW_SECONDS)
        return time.time() + (pause if is_settled else LOADING_RECHECK_SECONDS)

    async def while_stale(self, key: Key) -> float | None:
        """Renews the lease, or the hub would take the member for lost whenever the watcher is away."""
        if not self._state.is_leading():
            return None
        await self._renew_lease(key.name)
        return time.time() + RENEW_SECONDS

    async def _update_node(self, member: Member) -> bool:
        """False while the member's figures are expected at any moment."""
        name, node = member.name, self._links.virtual_node(member.name)
        present = (node.parsed() or await self._links.nodes.get_live_json(node.key)) if node else None
        old = present["status"] if present else {}
        was = conditions.find(old, "Ready")
        options, room = MemberOptions.of(member), None
        if self._real.fresh(name) and self._usage.fresh(name):
            room = capacity_of(self._real_in[name], self._usage_in[name], options.pods)
        clusters, trouble = self._state.clusters, None
        unreachable = self._links.members.problems.get(name) or clusters.why_unreachable(name) or ""
        failures = FAILURES_TO_REPORT if unreachable and present else 0
        if name in clusters:
            failures = clusters.failures(name)
        if failures >= FAILURES_TO_REPORT or (failures and was.get("reason") == UNREACHABLE):
            trouble = (UNREACHABLE, was["message"] if was.get("reason") == UNREACHABLE else unreachable)
        elif problem := member.open_to_problem or options.problem:
            trouble = ("InvalidConfig", problem)
        elif not room and was.get("reason") in (None, WAITING):
            why = unreachable or self._real.problem(name) or self._usage.problem(name)
            trouble = (WAITING, why or "it is being read")
        # A slow cache says nothing about the member, so then the status stays.
        status = status_fields(old, room, trouble, time.time()) if room or trouble else {}
        if status and member.kubernetes_version:
            status["status/nodeInfo/kubeletVersion"] = member.kubernetes_version
        if not self._state.settings.has_kubelet_api:
            # Helm takes its rights before it can withdraw the address, which passes to some other Pod.
            status["status/addresses"] = []
        written = await self._write(member, present, self._identity(member, present, room), status)
        now = conditions.find(written["status"], "Ready") if written else was
        if now.get("reason") not in (was.get("reason"), WAITING):
            type_ = "virtual_node_ready" if now["status"] == "True" else "virtual_node_not_ready"
            self._emit(type_, name, now["message"], now["reason"])
        return bool(room or failures or not written)

    def _identity(self, member: Member, present: Json | None, room: Capacity | None) -> Json:
        arch = room.arch if room else present and present["metadata"]["labels"].get(ARCH_LABEL)
        labels = ({ARCH_LABEL: arch} if arch else {}) | node_labels(member)
        spec = present["spec"] if present else {}
        owner = {"apiVersion": PEDIA_CLUSTERS.api_version, "kind": "PediaCluster", "name": member.name}
        origin = Origin(member.name, NODE, "", member.name, "")
        marks = marked(origin, self._state.hub_id, labels, {}, present)
        return marks | {
            "metadata/labels": self._with_namespaces(marks["metadata/labels"], member),
            "metadata/ownerReferences": [owner | {"uid": member.uid}],
            "spec/taints": _taints(spec.get("taints", []), is_closed=not member.takes_pods),
            # A cloud's controller deletes a Node that is not ready and whose name it does not know. Given an
            # id that it cannot read, it leaves the Node alone. Once set, an id cannot be changed.
            "spec/providerID": spec.get("providerID") or f"sandfleet://{node_name(member.name)}",
        }

    def _with_namespaces(self, labels: dict[str, str], member: Member) -> dict[str, str]:
        """The affinity that the webhook gives a Pod asks for the label of its namespace."""
        others = {key: value for key, value in labels.items() if not key.startswith(NAMESPACE_LABEL_PREFIX)}
        taken = (found for found in self._links.offloadings.values() if takes_pods_of(found, member))
        return others | {namespace_label(found.key.namespace): "true" for found in taken}

    async def _write(self, member: Member, present: Json | None, identity: Json, status: Json) -> Json | None:
        hub, nodes = self._state.clusters.kube(HUB), self._links.nodes
        key = Key(HUB, "", node_name(member.name))
        try:
            if not present:
                if await hub.get(NODES, "", key.name):
                    raise Conflict("")
                present = await hub.create(NODES, new_object(NODES, "Node", "", key.name, identity | status))
            for fields, subresource in ((identity, ""), (status, "status")):
                if changes := differing(present, fields):
                    version = int(present["metadata"]["resourceVersion"])
                    present = await hub.set_fields(
                        NODES, "", key.name, version, changes, subresource=subresource
                    )
        except (Conflict, NotFound):
            is_foreign = await nodes.get_live_json(key) and not self._links.virtual_node(member.name)
            if is_foreign and self._state.notices.is_new_problem(NODE, key, member.uid):
                self._emit("reflection_refused", member.name, "is not ours, so the member takes no pods")
            return None
        nodes.apply_response(HUB, present)
        return present

    async def _renew_lease(self, name: str) -> None:
        node = self._links.virtual_node(name)
        if not node:
            self._renewed_at.pop(name, None)
        if not node or time.time() < self._renewed_at.get(name, 0) + RENEW_SECONDS - 1:
            return
        owner = {"apiVersion": "v1", "kind": "Node", "name": node.key.name, "uid": node.uid}
        fields = {
            "metadata/ownerReferences": [owner],
            "spec/holderIdentity": node.key.name,
            "spec/leaseDurationSeconds": LEASE_SECONDS,
            "spec/renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ"),
        }
        lease = new_object(LEASES, "Lease", "kube-node-lease", node.key.name, fields)
        await self._state.clusters.kube(HUB).apply(LEASES, lease)
        self._renewed_at[name] = time.time()

    async def _remove(self, key: Key) -> None:
        """The hub then deletes the pods that were bound to it."""
        self._renewed_at.pop(key.name, None)
        metrics.forget_cluster(key.name)
        if node := self._links.virtual_node(key.name):
            await self._links.members.cache.get_live_json(key)
            member = self._links.members.get(key.name)
            if not (member and self._links.is_in_use(member)) and await self._links.nodes.remove(node):
                self._emit("virtual_node_removed", key.name, "the member is open to no namespace")

    def _emit(self, type_: str, member: str, message: str, reason: str | None = None) -> None:
        self._state.notices.emit(type_, "Node", Key(member, "", node_name(member)), message, reason)


def _taints(present: list[Json], *, is_closed: bool) -> list[Json]:
    """Those of others stay, in their order."""
    taints = present
    if not any(TAINT.items() <= taint.items() for taint in taints):
        others = [each for each in taints if (each["key"], each["effect"]) != (TAINT["key"], TAINT["effect"])]
        taints = [TAINT, *others]
    if not is_closed:
        return [taint for taint in taints if taint != CLOSED_TAINT]
    return taints if CLOSED_TAINT in taints else [*taints, CLOSED_TAINT]

"""The capacity of a member, from its nodes and its own pods."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from sandfleet.kube import Json
from sandfleet.kube.resource import FINAL_PHASES
from sandfleet.reflector.model.items import Identity, identity
from sandfleet.resources import conditions
from sandfleet.resources.fleet.offloading import matches_node_selector
from sandfleet.resources.fleet.origin import origin_of
from sandfleet.resources.quantities import thousandths

ARCH_LABEL = "kubernetes.io/arch"

Amounts = Counter[str]
"""In thousandths, by resource."""


def amounts(quantities: dict[str, str] | None) -> Amounts:
    return Counter({name: thousandths(text) for name, text in (quantities or {}).items()})


@dataclass(slots=True)
class RealNode(Identity):
    labels: dict[str, str]
    taints: list[Json]
    allocatable: Amounts
    is_usable: bool

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta, spec, status = obj["metadata"], obj.get("spec", {}), obj.get("status", {})
        return cls(
            *identity(cluster, obj),
            labels=meta.get("labels", {}),
            taints=[taint for taint in spec.get("taints", ()) if taint["effect"] != "PreferNoSchedule"],
            allocatable=amounts(status.get("allocatable")),
            is_usable=conditions.is_true(status, "Ready") and not spec.get("unschedulable"),
        )

    def takes(self, placement: Json) -> bool:
        required = placement.get("nodeAffinity", {}).get("requiredDuringSchedulingIgnoredDuringExecution")
        tolerations = placement.get("tolerations", ())
        return (
            self.is_usable
            and placement.get("nodeSelector", {}).items() <= self.labels.items()
            and (
                not required
                or matches_node_selector(required["nodeSelectorTerms"], self.key.name, self.labels)
            )
            and all(any(_tolerates(each, taint) for each in tolerations) for taint in self.taints)
        )


@dataclass(slots=True)
class Usage(Identity):
    """What a pod of the member's own takes up. The hub's scheduler counts our copies itself."""

    node: str
    requests: tuple[tuple[str, int], ...]

    @classmethod
    def read(cls, hub_id: str, cluster: str, obj: Json) -> Self:
        spec = obj.get("spec", {})
        is_finished = obj.get("status", {}).get("phase") in FINAL_PHASES
        counts = not is_finished and not origin_of(cluster, obj, hub_id)
        requests = tuple(_requests(spec).items()) if counts else ()
        return cls(*identity(cluster, obj), spec.get("nodeName", ""), requests)


@dataclass(frozen=True)
class Capacity:
    capacity: Amounts
    allocatable: Amounts
    arch: str | None
    """If all the nodes agree."""


def capacity_of(nodes: Iterable[RealNode], pods: Iterable[Usage], placement: Json) -> Capacity:
    usable = {node.key.name: node for node in nodes if node.takes(placement)}
    capacity: Amounts = sum((node.allocatable for node in usable.values()), Counter())
    used: Amounts = Counter()
    for pod in pods:
        if pod.node in usable:
            used.update(dict(pod.requests))
    archs = {node.labels.get(ARCH_LABEL) for node in usable.values()}
    return Capacity(capacity, capacity - used, archs.pop() if len(archs) == 1 else None)


def _requests(spec: Json) -> Amounts:
    def of(holder: Json) -> Amounts:
        return amounts(holder.get("resources", {}).get("requests"))

    running: Amounts = Counter()
    peak: Amounts = Counter()
    for container in spec.get("initContainers", ()):
        peak |= running + of(container)
        if container.get("restartPolicy") == "Always":
            running += of(container)
    running += sum(map(of, spec.get("containers", ())), Counter())
    return (running | peak | of(spec)) + amounts(spec.get("overhead")) + amounts({"pods": "1"})


def _tolerates(toleration: Json, taint: Json) -> bool:
    return (
        toleration.get("key", "") in ("", taint["key"])
        and toleration.get("effect", "") in ("", taint["effect"])
        and (toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", ""))
    )

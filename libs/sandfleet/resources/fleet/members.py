"""A PediaCluster as the services that work in members see it."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Self

from sandfleet.kube import Json, Key
from sandfleet.messages.labels import quoted
from sandfleet.resources.fleet.connector import CONNECTOR_ANNOTATION
from sandfleet.resources.names import NAMESPACE_PATTERN

OPEN_TO_ANNOTATION = "sandfleet.io/open-to"
NO_NAMESPACE = "-"
SANDBOXES_LABEL = "sandfleet.io/sandboxes"
CORDONED_ANNOTATION = "sandfleet.io/cordoned"
ROUTED_ANNOTATION = "sandfleet.io/pods-routed"
PRIORITY_ANNOTATION = "sandfleet.io/priority"
# While one of these is on a PediaCluster, its member is served, deleted or not.
SANDBOXES_FINALIZER = "sandfleet.io/claimed-sandboxes"
PODS_FINALIZER = "sandfleet.io/offloaded-pods"
WORKLOAD_FINALIZERS = (SANDBOXES_FINALIZER, PODS_FINALIZER)
ABANDON_ANNOTATION = "sandfleet.io/abandon-workloads"
# Only a member with a connector has it.
LINKED_CONDITION = "ConnectorLinked"


def parse_open_to(text: str) -> tuple[str, ...]:
    patterns = tuple(part for part in re.split(r"[,\s]+", text) if part and part != NO_NAMESPACE)
    for pattern in patterns:
        if not re.fullmatch(NAMESPACE_PATTERN, pattern):
            raise ValueError(f"{quoted(pattern)} must be a namespace, in which * stands for any text")
    return patterns


def is_among(namespace: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(namespace, pattern) for pattern in patterns)


def is_removed(deleting: bool, finalizers: list[str]) -> bool:
    """Whether a PediaCluster is deleted and no longer waits for any workload."""
    return deleting and not any(each in finalizers for each in WORKLOAD_FINALIZERS)


@dataclass(slots=True)
class Member:
    """A member cluster, as its PediaCluster describes it."""

    key: Key
    uid: str
    version: int
    is_leaving: bool
    """Its PediaCluster has been deleted."""
    finalizers: list[str]
    labels: dict[str, str]
    annotations: dict[str, str]
    connection_revision: str | None
    kubernetes_version: str
    is_new: bool = False
    """cluster-synchro has yet to write its first status."""
    open_to: tuple[str, ...] = ()
    open_to_problem: str | None = None
    """While there is one, it is open to nothing new and closed to nothing that is there."""

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta, status = obj["metadata"], obj.get("status", {})
        member = cls(
            key=Key.of(cluster, obj),
            uid=meta["uid"],
            version=int(meta["resourceVersion"]),
            is_leaving="deletionTimestamp" in meta,
            finalizers=meta.get("finalizers", []),
            labels=meta.get("labels", {}),
            annotations=meta.get("annotations", {}),
            connection_revision=status.get("connectionRevision"),
            kubernetes_version=status.get("version", ""),
            is_new=not status,
        )
        try:
            member.open_to = parse_open_to(member.annotations.get(OPEN_TO_ANNOTATION, ""))
        except ValueError as error:
            member.open_to_problem = f"{OPEN_TO_ANNOTATION}: {error}"
        return member

    @property
    def name(self) -> str:
        return self.key.name

    @property
    def deleting(self) -> bool:
        """Whether its PediaCluster is deleted and the member is no longer served."""
        return is_removed(self.is_leaving, self.finalizers)

    @property
    def takes_pods(self) -> bool:
        return not self.is_leaving and bool(self.open_to or self.open_to_problem)

    @property
    def due_finalizers(self) -> list[str]:
        """Those for the workloads that may still come."""
        hosts = SANDBOXES_LABEL in self.labels and not self.is_leaving
        return [SANDBOXES_FINALIZER] * hosts + [PODS_FINALIZER] * self.takes_pods

    @property
    def has_sandboxes(self) -> bool:
        """Also while it is being drained, so that those that are left are served."""
        return SANDBOXES_LABEL in self.labels or SANDBOXES_FINALIZER in self.finalizers

    @property
    def has_connector(self) -> bool:
        """Whether its sandboxes are reached through a connector, and never directly."""
        return CONNECTOR_ANNOTATION in self.annotations

    @property
    def takes_pools(self) -> bool:
        return self.labels.get(SANDBOXES_LABEL) == "true" and not self.is_leaving

    @property
    def is_cordoned(self) -> bool:
        return self.annotations.get(CORDONED_ANNOTATION, "false").lower() != "false"

    @property
    def is_routed(self) -> bool:
        """Whether its Pods and those of the hub and of other routed members reach each other's addresses."""
        return not self.has_connector or self.annotations.get(ROUTED_ANNOTATION, "").lower() == "true"

    @property
    def priority(self) -> int:
        text = self.annotations.get(PRIORITY_ANNOTATION, "").strip()
        return int(text) if re.fullmatch(r"[+-]?[0-9]{1,9}", text) else 0

    def is_open_to(self, namespace: str) -> bool:
        return is_among(namespace, self.open_to)

"""The Pod that a Sandbox should have, and what we read from the one that it has."""

import sys
from dataclasses import dataclass
from typing import NamedTuple, Self

from sandfleet.egress.pod import CONTAINER as FIREWALL
from sandfleet.kube import Json, Key
from sandfleet.messages.base import parse_time
from sandfleet.messages.labels import without_reserved
from sandfleet.pod_keeper import user_namespaces
from sandfleet.pod_keeper.agent import CRIU_VOLUME, containers_with_agent
from sandfleet.pod_keeper.firewall.sidecar import Sidecar, with_firewall
from sandfleet.pod_keeper.images import Applied, digest_without_images
from sandfleet.pod_keeper.injection import with_injected_agent
from sandfleet.pod_keeper.marks import Marks, missing_marks
from sandfleet.pod_keeper.pod_faults import fault_of
from sandfleet.pod_keeper.volumes import pod_volumes
from sandfleet.resources import conditions, names
from sandfleet.resources.sandboxes.checkpoint import digest_of
from sandfleet.resources.sandboxes.criu import uses_criu
from sandfleet.resources.sandboxes.sandbox import Sandbox, controlled_by, controller_uid
from sandfleet.resources.sandboxes.templates import Template, agent_container

# A shell or `sleep` as process 1 ignores SIGTERM, so each pause and image change would take Kubernetes' 30 s.
GRACE_SECONDS = 5


def pod_for(
    sandbox: Sandbox,
    template: Template,
    agent_public_keys: str = "",
    agent_image: str = "",
    authorities: str = "",
) -> Json:
    meta = template.pod.get("metadata") or {}
    ours = {names.SANDBOX_ID_LABEL: sandbox.id} | ({names.POOL_LABEL: sandbox.pool} if sandbox.pool else {})
    spec = dict(template.pod["spec"])
    if spec.get("automountServiceAccountToken") is None:
        spec["automountServiceAccountToken"] = False
    if spec.get("terminationGracePeriodSeconds") is None:
        spec["terminationGracePeriodSeconds"] = GRACE_SECONDS
    if template.volumes:
        spec["volumes"] = pod_volumes(sandbox, template)
    if template.agent is not None:
        spec["containers"] = containers_with_agent(template, agent_public_keys)
        if sandbox.pause and sandbox.pause.needs_exact_image and sandbox.saved:
            (agent_container({"spec": spec}, template.agent) or {})["image"] = sandbox.saved.exact_image
    if uses_criu(template.agent):
        spec["volumes"] = [*(spec.get("volumes") or ()), CRIU_VOLUME]
    if template.injected:
        spec = with_injected_agent(spec, template.agent or {}, agent_image)
    if template.firewall is not None:
        with_agent = None if template.agent is None else agent_container({"spec": spec}, template.agent)
        spec = with_firewall(spec, Sidecar(agent_image, authorities), agent_public_keys, with_agent)
    for group in ("initContainers", "containers"):
        if isinstance(spec.get(group), list):
            spec[group] = [_reporting_output(container) for container in spec[group]]
    applied = Applied.of(template.pod, digest_without_images(template.pod))
    own = {part: without_reserved(meta.get(part) or {}) for part in ("labels", "annotations")}
    marks = missing_marks(sandbox, Marks.read(own))
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "namespace": sandbox.key.namespace,
            "name": sandbox.key.name,
            "labels": own["labels"] | ours | marks["labels"],
            "annotations": own["annotations"] | applied.annotation() | marks["annotations"],
            "ownerReferences": owned_by(sandbox),
        },
        "spec": spec,
    }


def owned_by(sandbox: Sandbox) -> list[Json]:
    [owner] = controlled_by("Sandbox", sandbox.key.name, sandbox.uid)
    return [owner | {"blockOwnerDeletion": True}]


def _reporting_output(container: object) -> object:
    """Has the kubelet put the end of its log into the Pod's status when it fails."""
    if not isinstance(container, dict) or container.get("terminationMessagePolicy"):
        return container
    return container | {"terminationMessagePolicy": "FallbackToLogsOnError"}


class Restarts(NamedTuple):
    times: int = 0
    last_at: str | None = None


def _restarts(container: Json) -> Restarts:
    ended = container.get("lastState", {}).get("terminated", {}).get("finishedAt")
    return Restarts(
        container["restartCount"], ended or container.get("state", {}).get("running", {}).get("startedAt")
    )


@dataclass(slots=True, kw_only=True)
class Pod:
    """What the cache keeps of a Pod."""

    key: Key
    uid: str
    version: int
    created_at: float
    sandbox_uid: str | None
    sandbox_key: Key
    """Its own key, unless a Sandbox of another name owns it."""
    labelled: bool
    deleting: bool
    phase: str
    ready: bool
    ip: str | None
    node: str | None
    marks: Marks
    applied: Applied
    container_ids: dict[str, str]
    digests: tuple[str, ...]
    """Of the images that its containers run."""
    has_user_namespace: bool
    awaits_runtime: bool
    """Its node has yet to make its namespaces and its network."""
    reason: str
    """Why it is not ready or has ended, if that is anything but routine."""
    message: str
    restarts: dict[str, Restarts] | None = None
    """Of those containers that have had any."""
    has_firewall: bool = False
    on_host_network: bool = False

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta, spec, status = obj["metadata"], obj.get("spec", {}), obj.get("status", {})
        reason, message = fault_of(status, spec.get("nodeName"))
        is_set_up = conditions.find(status, "PodReadyToStartContainers").get("status")
        key, sandbox_uid = Key.of(cluster, obj), controller_uid(obj, "Sandbox")
        owner = next(
            (o["name"] for o in meta.get("ownerReferences", ()) if o["uid"] == sandbox_uid), key.name
        )
        return cls(
            key=key,
            uid=meta["uid"],
            version=int(meta["resourceVersion"]),
            created_at=parse_time(meta.get("creationTimestamp")) or 0,
            sandbox_uid=sandbox_uid,
            sandbox_key=key if owner == key.name else key._replace(name=owner),
            labelled=names.SANDBOX_ID_LABEL in meta.get("labels", ()),
            deleting="deletionTimestamp" in meta,
            phase=status.get("phase", "Pending"),
            ready=conditions.is_true(status, "Ready"),
            ip=status.get("podIP"),
            node=spec.get("nodeName"),
            marks=Marks.read(meta),
            applied=Applied.read(obj),
            container_ids={c["name"]: c.get("containerID", "") for c in status.get("containerStatuses", ())},
            digests=tuple(
                sys.intern(digest_of(c.get("imageID"))) for c in status.get("containerStatuses", ())
            ),
            has_user_namespace=user_namespaces.asks_for_one(spec),
            has_firewall=any(c.get("name") == FIREWALL for c in spec.get("initContainers", ())),
            on_host_network=bool(spec.get("hostNetwork")),
            awaits_runtime=status.get("phase") == "Pending" and is_set_up == "False",
            reason=reason,
            message=user_namespaces.named_fault(spec, message),
            restarts={
                c["name"]: _restarts(c) for c in status.get("containerStatuses", ()) if c.get("restartCount")
            }
            or None,
        )

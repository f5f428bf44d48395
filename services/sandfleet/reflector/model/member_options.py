"""What an administrator has set, in a PediaCluster's annotations, for the copies in that member."""

import re
from dataclasses import dataclass, field
from typing import Any, Self

from pydantic import ConfigDict, ValidationError

from sandfleet.kube import Json
from sandfleet.kube.yaml_reading import YamlError, read_yaml
from sandfleet.messages.base import Model
from sandfleet.reflector.model.pod_security import LEVELS
from sandfleet.resources.fleet.members import Member, is_among

PODS_ANNOTATION = "sandfleet.io/pod-placement"
SECURITY_ANNOTATION = "sandfleet.io/pod-security"
NAMES_ANNOTATION = "sandfleet.io/remote-names"


def allows_name(member: Member, namespace: str) -> bool:
    """As an offloading's own choice. The member's admission or role bindings may favour certain names."""
    return is_among(namespace, re.split(r"[,\s]+", member.annotations.get(NAMES_ANNOTATION, "")))


class _PodPlacement(Model):
    model_config = ConfigDict(extra="forbid")

    node_selector: dict[str, str] | None = None
    tolerations: list[dict[str, Any]] | None = None
    node_affinity: dict[str, Any] | None = None


@dataclass(frozen=True)
class MemberOptions:
    storage_class: str | None = None
    ingress_class: str | None = None
    load_balancer_class: str | None = None
    pods: Json = field(default_factory=dict)
    """Any of nodeSelector, tolerations and nodeAffinity."""
    problem: str | None = None
    """While there is one, the member takes no new pods."""
    pod_security: str | None = None
    """The least level that its remote namespaces enforce."""

    @classmethod
    def of(cls, member: Member) -> Self:
        pods, problem = {}, None
        try:
            text = member.annotations.get(PODS_ANNOTATION, "")
            pods = _PodPlacement.model_validate(read_yaml(text) or {}).plain() if text else {}
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"{PODS_ANNOTATION}: {'.'.join(map(str, first['loc'])) or 'it'}: {first['msg']}"
        except (YamlError, ValueError):
            problem = f"{PODS_ANNOTATION} is neither JSON nor YAML"
        storage, ingress, balancer = (
            member.annotations.get(f"sandfleet.io/{what}-class", "").strip() or None
            for what in ("storage", "ingress", "load-balancer")
        )
        level = member.annotations.get(SECURITY_ANNOTATION, "").strip().lower() or None
        if level and level not in LEVELS:
            level, problem = LEVELS[-1], f"{SECURITY_ANNOTATION} must be one of {', '.join(LEVELS)}"
        return cls(storage, ingress, balancer, pods, problem, level)

"""The rights in Kubernetes that a service can declare."""

from dataclasses import dataclass

from sandfleet.kube import Json, Resource
from sandfleet.kube.resource import CLUSTER_ROLES, ROLE_BINDINGS, ROLES
from sandfleet.resources.keys.secret_access import secrets_role_name


@dataclass(frozen=True)
class Rule:
    """One rule of a Role or a ClusterRole."""

    resource: Resource
    verbs: tuple[str, ...]
    subresource: str = ""
    names: tuple[str, ...] = ()

    def rbac(self) -> Json:
        name = f"{self.resource.plural}/{self.subresource}".rstrip("/")
        rule = {"apiGroups": [self.resource.group], "resources": [name], "verbs": list(self.verbs)}
        return rule | ({"resourceNames": list(self.names)} if self.names else {})


def binding_secrets_role(service: str) -> tuple[Rule, ...]:
    """What `NamespacedSecrets` needs."""
    role = secrets_role_name(service)
    return Rule(CLUSTER_ROLES, ("get", "bind"), names=(role,)), Rule(ROLE_BINDINGS, ("create",))


def keeping_role(role: str) -> Rule:
    """What `NamedSecrets` needs."""
    return Rule(ROLES, ("get", "create", "patch", "escalate"), names=(role,))

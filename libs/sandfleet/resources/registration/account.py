"""The ServiceAccount in a member through which one hub reads it, and writes if it is opened."""

import asyncio
import base64
import time
from contextlib import suppress
from dataclasses import dataclass

from sandfleet.kube import Conflict, Json, Kube, Resource
from sandfleet.kube.resource import (
    CLUSTER_ROLES,
    CONFIG_MAPS,
    CRDS,
    ENDPOINT_SLICES,
    EVENTS,
    INGRESSES,
    NAMESPACES,
    NETWORK_POLICIES,
    NODES,
    PODS,
    SECRETS,
    SERVICE_ACCOUNTS,
    SERVICE_CIDRS,
    SERVICES,
    VOLUME_CLAIMS,
)
from sandfleet.resources.installation.install import ensure_namespace
from sandfleet.resources.names import GROUP, SANDBOX_SETS, SANDBOX_TEMPLATES, SANDBOXES, SYSTEM_NAMESPACE
from sandfleet.resources.registration.errors import RegistrationError
from sandfleet.resources.registration.owned import Owned
from sandfleet.resources.registration.sync_list import ANY, Catalogue

CLUSTER_ROLE_BINDINGS = Resource(CLUSTER_ROLES.group, "v1", "clusterrolebindings")
HOSTED = (SANDBOXES, SANDBOX_SETS, SANDBOX_TEMPLATES)
HUB_ID_CHARS = 8
TOKEN_SECONDS = 30
POLL_SECONDS = 0.05


def reading_rules(entries: list[Json], catalogue: Catalogue) -> list[Json]:
    """`get` is never granted on a wildcard: that covers nodes/proxy and pods/exec, which run commands."""
    rules = [_rule(CRDS.group, [CRDS.plural], "get", "list")]
    for entry in entries:
        if entry["resources"] != [ANY]:
            rules.append(_rule(entry["group"], entry["resources"], "get", "list", "watch"))
            continue
        rules.append(_rule(entry["group"], [ANY], "list", "watch"))
        served: dict[str, list[str]] = {}
        for resource in catalogue.resources:
            if resource.can_be_watched and resource.plural != ANY and entry["group"] in (ANY, resource.group):
                served.setdefault(resource.group, []).append(resource.plural)
        rules += [_rule(group, sorted(plurals), "get") for group, plurals in sorted(served.items())]
    return rules


def offloading_rules() -> list[Json]:
    """In every namespace, since it makes namespaces of its own. That is as good as an administrator's."""
    written = (NAMESPACES, CONFIG_MAPS, SECRETS, SERVICES, VOLUME_CLAIMS, PODS, ENDPOINT_SLICES, INGRESSES)
    reading = ("get", "list", "watch")
    return [
        *(_rule(each.group, [each.plural], *reading, "create", "patch", "delete") for each in written),
        *(_rule(each.group, [each.plural], *reading) for each in (NODES, EVENTS)),
        _rule(PODS.group, ["pods/log"], "get"),
        _rule(PODS.group, ["pods/exec", "pods/attach", "pods/portforward"], "get", "create"),
    ]


def sandbox_rules() -> list[Json]:
    """Returns the rights for hosting pools, which are needed in addition to those for offloading."""
    writing = ("get", "list", "watch", "create", "patch", "delete")
    return [
        _rule(GROUP, [resource.plural for resource in HOSTED], *writing),
        _rule(GROUP, ["sandboxes/status", "sandboxsets/status"], "patch"),
        _rule(GROUP, ["sandboxes/finalizers"], "update"),
        _rule(EVENTS.group, [EVENTS.plural], "create", "patch"),
        _rule(SERVICE_CIDRS.group, [SERVICE_CIDRS.plural], "get"),
        _rule(NETWORK_POLICIES.group, [NETWORK_POLICIES.plural], "get", "create", "patch"),
    ]


def _rule(group: str, resources: list[str], *verbs: str) -> Json:
    return {"apiGroups": [group], "resources": resources, "verbs": list(verbs)}


def role_binding(role: Owned, service_account: Owned) -> Json:
    subject = {"kind": "ServiceAccount", "namespace": service_account.namespace, "name": service_account.name}
    return {
        "roleRef": {"apiGroup": CLUSTER_ROLES.group, "kind": role.kind, "name": role.name},
        "subjects": [subject],
    }


@dataclass(frozen=True, repr=False)
class Token:
    value: bytes
    ca: bytes | None
    """The authority by which the member's own Pods verify its API server."""


class Account:
    """The ServiceAccount, token, role and binding that one hub has in a member."""

    def __init__(self, cluster: str, hub_id: str) -> None:
        # Named for the hub too, so that two hubs never change or remove each other's.
        self.name = name = f"sandfleet-{cluster}-{hub_id[:HUB_ID_CHARS]}"
        self.service_account = Owned(cluster, SERVICE_ACCOUNTS, "ServiceAccount", SYSTEM_NAMESPACE, name)
        self._token = Owned(cluster, SECRETS, "Secret", SYSTEM_NAMESPACE, name)
        self._role = Owned(cluster, CLUSTER_ROLES, "ClusterRole", "", name)
        self._binding = Owned(cluster, CLUSTER_ROLE_BINDINGS, "ClusterRoleBinding", "", name)
        self.grant = (self._binding, self._role)
        self.objects = (*self.grant, self._token, self.service_account)

    def granted_to(self, service_account: Owned, rules: list[Json]) -> list[Json]:
        """The role and its binding alone, for another account that calls in the hub's place."""
        binding = role_binding(self._role, service_account)
        return [self._role.as_new({"rules": rules}), self._binding.as_new(binding)]

    async def create(self, member: Kube, rules: list[Json]) -> Token:
        """Or update it. Its token stays the same and does not expire."""
        for owned in self.objects:
            await owned.read(member)
        with suppress(Conflict):
            await ensure_namespace(member, SYSTEM_NAMESPACE)
        # The role first, since it is what the user is likeliest to be refused.
        await self._role.write(member, {"rules": rules})
        await self.service_account.write(member, {"automountServiceAccountToken": False})
        await self._binding.write(member, role_binding(self._role, self.service_account))
        secret: Json | None = await self._token.write(
            member,
            {"type": "kubernetes.io/service-account-token"},
            annotations={"kubernetes.io/service-account.name": self.name},
        )
        deadline = time.monotonic() + TOKEN_SECONDS
        while not (data := (secret or {}).get("data") or {}).get("token"):
            if time.monotonic() > deadline:
                raise RegistrationError(
                    f"the member put no token in {self._token} within {TOKEN_SECONDS} s; "
                    "does its controller manager run?"
                )
            await asyncio.sleep(POLL_SECONDS)
            secret = await self._token.read(member)
        return Token(base64.b64decode(data["token"]), base64.b64decode(data.get("ca.crt", "")) or None)

    async def delete(self, member: Kube) -> list[Owned]:
        """Returns what there was of it."""
        return [owned for owned in self.objects if await owned.delete(member)]

"""How a service gets at the Secrets that it needs, and at no others.

RBAC cannot say "everywhere but here", and cannot foresee the names that users choose. So a service asks for
each namespace or name when it is first denied, and `secret_policy` refuses what it must never have.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

from sandfleet.kube import Conflict, Denied, Json, Kube, NotFound
from sandfleet.kube.resource import CLUSTER_ROLES, ROLE_BINDINGS, ROLES, SECRETS
from sandfleet.resources import names
from sandfleet.resources.keys.service_accounts import account_name

# Roles in the system namespace that list Secrets by name.
MEMBER_SECRETS_ROLE = "sandfleet-member-secrets"
VOLUME_SECRETS_ROLE = "sandfleet-volume-secrets"
# How long an API server may take to go by a new role or binding.
GRANT_SECONDS = 5
RETRY_SECONDS = 0.05

_LABELS = {names.MANAGED_BY_LABEL: names.MANAGER}

T = TypeVar("T")


def secrets_role_name(service: str) -> str:
    return f"{account_name(service)}-secrets"


class NamespacedSecrets:
    """Binds a service's ClusterRole for Secrets in each namespace of the hub where it needs them."""

    def __init__(self, hub: Kube, service: str, system_namespace: str) -> None:
        self._hub = hub
        self._role = secrets_role_name(service)
        self._subject = {
            "kind": "ServiceAccount",
            "namespace": system_namespace,
            "name": account_name(service),
        }

    async def call(self, namespace: str, request: Callable[[], Awaitable[T]]) -> T:
        """Raises `Forbidden` for a namespace whose Secrets it may not have."""
        return await _granting(request, lambda: self._bind(namespace))

    async def get(self, namespace: str, name: str) -> Json | None:
        try:
            return await self.call(namespace, lambda: self._hub.get(SECRETS, namespace, name))
        except NotFound:  # The namespace.
            return None

    async def _bind(self, namespace: str) -> None:
        if (role := await self._hub.get(CLUSTER_ROLES, "", self._role)) is None:
            raise Denied(f"there is no ClusterRole {self._role}: upgrade the chart to the services' release")
        # So that it goes when Sandfleet is uninstalled.
        owner = {"apiVersion": CLUSTER_ROLES.api_version, "kind": "ClusterRole", "name": self._role}
        binding = {
            "metadata": {
                "namespace": namespace,
                "name": self._role,
                "labels": _LABELS,
                "ownerReferences": [owner | {"uid": role["metadata"]["uid"]}],
            },
            "roleRef": {"apiGroup": CLUSTER_ROLES.group, "kind": "ClusterRole", "name": self._role},
            "subjects": [self._subject],
        }
        with contextlib.suppress(Conflict):
            await self._hub.create(ROLE_BINDINGS, binding)


class NamedSecrets:
    """Keeps a Role of the system namespace that allows reading the Secrets which it lists."""

    def __init__(self, hub: Kube, role: str, system_namespace: str) -> None:
        self._hub = hub
        self._role = role
        self._namespace = system_namespace

    async def call(
        self,
        wanted: Collection[str],
        request: Callable[[], Awaitable[T]],
        is_in_use: Callable[[str], bool] = lambda _: True,
    ) -> T:
        """Raises `Forbidden` for one of Sandfleet's own. Names that are not in use make way."""
        return await _granting(request, lambda: self._allow(wanted, is_in_use))

    async def _allow(self, wanted: Collection[str], is_in_use: Callable[[str], bool]) -> None:
        present = await self._hub.get(ROLES, self._namespace, self._role) or {}
        listed = {name for rule in present.get("rules") or () for name in rule.get("resourceNames", ())}
        if listed.issuperset(wanted):
            return
        meta: Json = {"namespace": self._namespace, "name": self._role, "labels": _LABELS}
        if present:
            meta["resourceVersion"] = present["metadata"]["resourceVersion"]
        rule = {"apiGroups": [""], "resources": [SECRETS.plural], "verbs": ["get"]}
        rules = [rule | {"resourceNames": sorted({*filter(is_in_use, listed), *wanted})}]
        with contextlib.suppress(Conflict):  # The next try sees the other write.
            await self._hub.apply(
                ROLES, {"apiVersion": ROLES.api_version, "kind": "Role", "metadata": meta, "rules": rules}
            )


async def _granting(request: Callable[[], Awaitable[T]], grant: Callable[[], Awaitable[None]]) -> T:
    deadline, pause = time.monotonic() + GRANT_SECONDS, 0.0
    while True:
        try:
            return await request()
        except Denied:
            if time.monotonic() > deadline:
                raise
        await grant()
        await asyncio.sleep(pause)
        pause = pause * 2 or RETRY_SECONDS

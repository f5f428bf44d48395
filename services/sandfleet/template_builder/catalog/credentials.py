"""The Secrets that hold owners' credentials for registries."""

import base64
import contextlib
import secrets
from collections.abc import Iterator

import orjson

from sandfleet.kube import HUB, Conflict, Denied, Json, Key, NotFound, clock
from sandfleet.kube.resource import SECRETS
from sandfleet.messages.base import parse_time
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.templates import RegistryLogin
from sandfleet.resources import names
from sandfleet.resources.keys.secret_access import NamespacedSecrets
from sandfleet.resources.templates.objects import Build, BuildPhase
from sandfleet.runtime.controller.reconciler import earliest
from sandfleet.runtime.signals import KeyedLocks, Signal
from sandfleet.template_builder.policy import DOCKER_HUB, full_name
from sandfleet.template_builder.state import HubPool, State

MAX_SECRETS_PER_OWNER = 256
_FILE = ".dockerconfigjson"
_DOCKER_HUB_LOGIN = "https://index.docker.io/v1/"
_GCP_USER = "_json_key"


def docker_config(image: str, login: RegistryLogin) -> str:
    """Returns the Secret's value. It is for that image's registry alone."""
    user, password = login.username, login.password
    if login.type == "gcp":
        user, password = _GCP_USER, login.service_account_json
    registry = full_name(image).partition("/")[0]
    hosts = [registry, _DOCKER_HUB_LOGIN] if registry == DOCKER_HUB else [registry]
    config = {"auths": {host: {"username": user, "password": password} for host in hosts}}
    return base64.b64encode(orjson.dumps(config)).decode()


def secrets_of_build(build: Build) -> list[str]:
    if build.phase == BuildPhase.ERROR:
        return []
    given = [build.recipe.pull_secret] if build.recipe and build.recipe.pull_secret else []
    return [*given, *((build.base and build.base.pull_secrets) or ())]


def secrets_of_pool(pool: HubPool) -> list[str]:
    pod = pool.spec.get("template", {}).get("spec", {}) if pool.is_built else {}
    return [each.get("name") for each in pod.get("imagePullSecrets") or ()]


class PullSecrets:
    """Their names are random, so that they tell nothing of a password. Equal credentials share one."""

    def __init__(self, state: State, access: NamespacedSecrets) -> None:
        self._state = state
        self._access = access
        self._locks: KeyedLocks[str] = KeyedLocks()
        self._stored_at: dict[Key, float] = {}
        self.stored: Signal[[Key]] = Signal()

    async def store(self, namespace: str, owner: str, image: str, login: RegistryLogin) -> str:
        """Returns the Secret's name."""
        data = {_FILE: docker_config(image, login)}
        async with self._locks[namespace]:
            own = await self._access.call(namespace, lambda: self._list(namespace, owner))
            secret = next((each for each in own if each.get("data") == data), None)
            if secret is None and len(own) >= MAX_SECRETS_PER_OWNER:
                message = f"{owner}'s templates may use {MAX_SECRETS_PER_OWNER} different credentials"
                raise SandfleetError(Code.QUOTA_EXCEEDED, message, retryable=False)
            if secret is None:
                secret = await self._state.hub.create(SECRETS, _new_secret(namespace, owner, data))
            key = Key.of(HUB, secret)
            self._stored_at[key] = clock.now()
        self.stored.emit(key)
        return key.name

    def namespaces(self) -> set[Key]:
        """The keys of `sweep`."""
        keys = [*self._state.builds.keys(), *self._state.pools.keys()]
        return {key._replace(name="") for key in keys}

    async def sweep(self, place: Key) -> float | None:
        """Deletes those of a namespace that nothing refers to."""
        namespace, due = place.namespace, []
        async with self._locks[namespace]:
            try:
                stored = await self._list(namespace)
            except Denied:  # The right is asked for with the namespace's first Secret.
                return None
            used = set(self._used_in(namespace))
            for secret in stored:
                key, meta = Key.of(HUB, secret), secret["metadata"]
                if key.name in used:
                    continue
                since = self._stored_at.get(key) or parse_time(meta["creationTimestamp"]) or 0
                if (at := since + self._state.settings.unused_pool_seconds) > clock.now():
                    due.append(at)
                    continue
                with contextlib.suppress(NotFound, Conflict):
                    await self._state.hub.delete(SECRETS, namespace, key.name, uid=meta["uid"])
                self._stored_at.pop(key, None)
        return earliest(*due)

    def _used_in(self, namespace: str) -> Iterator[str]:
        for build in self._state.builds.values():
            yield from secrets_of_build(build) if build.key.namespace == namespace else ()
        for pool in self._state.pools.values():
            yield from secrets_of_pool(pool) if pool.key.namespace == namespace else ()

    async def _list(self, namespace: str, owner: str | None = None) -> list[Json]:
        labels = f"{names.BUILT_LABEL},{names.OWNER_LABEL}{f'={owner}' if owner else ''}"
        return [each async for each in self._state.hub.items(SECRETS, namespace, labels=labels)]


def _new_secret(namespace: str, owner: str, data: Json) -> Json:
    labels = {names.MANAGED_BY_LABEL: names.MANAGER, names.BUILT_LABEL: "true", names.OWNER_LABEL: owner}
    return {
        "metadata": {"namespace": namespace, "name": f"tpl-pull-{secrets.token_hex(10)}", "labels": labels},
        "type": "kubernetes.io/dockerconfigjson",
        "immutable": True,
        "data": data,
    }

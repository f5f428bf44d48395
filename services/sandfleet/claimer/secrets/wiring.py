"""The cache, rights and verbs of secrets."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from sandfleet.claimer.audit.rules import SECRET_SET
from sandfleet.claimer.audit.wiring import Audit
from sandfleet.claimer.secrets.headers import SecretHeaders
from sandfleet.claimer.secrets.keyring import SealingKeyring
from sandfleet.claimer.secrets.operations import SecretOperations
from sandfleet.claimer.secrets.store import SecretSet, SecretStore
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.state.owners import Owners, owner_of
from sandfleet.kube import HUB, clock
from sandfleet.kube.resource import SECRETS
from sandfleet.messages.replies import Reply
from sandfleet.resources.declared import Declared
from sandfleet.resources.keys.sealing import SECRET_NAME
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.names import SECRET_SETS
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.signals import Signal

RULE = Rule(SECRET_SETS, ("get", "list", "create", "patch"))
SYSTEM_RULE = Rule(SECRETS, ("get",), names=(SECRET_NAME,))


@dataclass(frozen=True)
class Secrets:
    handlers: dict[str, Callable[[str, Any], Awaitable[Reply]]]
    headers: SecretHeaders
    changed: Signal[[str]]
    """With an owner whose sandboxes may be due other headers."""


def start_secrets(runtime: Runtime[ClaimerSettings], owners: Owners, keys: Keyring, audit: Audit) -> Secrets:
    hub = runtime.kube(HUB)
    cache = runtime.cache(SECRET_SETS, SecretSet.read, where=HUB.__eq__, optional=True)
    store = SecretStore(hub, cache, SealingKeyring(hub, runtime.settings.system_namespace), audit.secrets)
    operations = SecretOperations(store, owners, clock.now)
    changed: Signal[[str]] = Signal()

    def on_secrets_change(*versions: SecretSet | None) -> None:
        for owner in {each.owner for each in versions if each}:
            changed.emit(owner)

    def on_owner_change(*versions: Declared | None) -> None:
        for owner in {owner_of(each) for each in versions if each}:
            changed.emit(owner)

    def store_trail(_: SecretSet | None, new: SecretSet | None) -> None:
        if new:
            audit.secrets.store_trail(new.owner, new.uid, new.audit_trail)

    cache.on_change(on_secrets_change)
    cache.on_change(store_trail)
    audit.rules.follow(SECRET_SET, cache, lambda each: each.owner)
    owners.cache.on_change(on_owner_change)
    handlers: dict[str, Callable[[str, Any], Awaitable[Reply]]] = {
        "create-secret": operations.create,
        "update-secret": operations.update,
        "secret": operations.get,
        "secrets": operations.list_secrets,
        "delete-secret": operations.delete,
        "seal": operations.seal,
    }
    return Secrets(handlers, SecretHeaders(store, owners, keys, runtime.events), changed)

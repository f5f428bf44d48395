"""The cache, rights and verbs of secrets."""

from collections.abc import Awaitable, Callable
from typing import Any

from sandfleet.claimer.secrets.keyring import SealingKeyring
from sandfleet.claimer.secrets.operations import SecretOperations
from sandfleet.claimer.secrets.store import SecretSet, SecretStore
from sandfleet.claimer.settings import ClaimerSettings
from sandfleet.claimer.state.owners import Owners
from sandfleet.kube import HUB, clock
from sandfleet.kube.resource import SECRETS
from sandfleet.messages.replies import Reply
from sandfleet.resources.keys.sealing import SECRET_NAME
from sandfleet.resources.names import SECRET_SETS
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime

RULE = Rule(SECRET_SETS, ("get", "list", "create", "patch"))
SYSTEM_RULE = Rule(SECRETS, ("get",), names=(SECRET_NAME,))

Handlers = dict[str, Callable[[str, Any], Awaitable[Reply]]]


def wire(runtime: Runtime[ClaimerSettings], owners: Owners) -> Handlers:
    hub = runtime.kube(HUB)
    cache = runtime.cache(SECRET_SETS, SecretSet.read, where=HUB.__eq__, optional=True)
    store = SecretStore(hub, cache, SealingKeyring(hub, runtime.settings.system_namespace))
    operations = SecretOperations(store, owners, clock.now)
    return {
        "create-secret": operations.create,
        "update-secret": operations.update,
        "secret": operations.get,
        "secrets": operations.list_secrets,
        "delete-secret": operations.delete,
        "seal": operations.seal,
    }

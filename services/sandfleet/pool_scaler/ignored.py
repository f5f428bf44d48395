"""Names the fields that we do not act on in an Event on their SandboxTemplate, which has no status."""

import contextlib
import hashlib
import time

import structlog

from sandfleet.kube import Conflict, Denied, Json, Key, KubeError, Unavailable
from sandfleet.kube.resource import EVENTS
from sandfleet.messages.base import format_time
from sandfleet.pool_scaler.members import COMPONENT
from sandfleet.pool_scaler.settings import PoolScalerSettings
from sandfleet.resources import conditions, names
from sandfleet.resources.declared import Declared
from sandfleet.resources.sandboxes.unhonoured import ignored_fields
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.runtime import Runtime

RETRY_SECONDS = 2

log = structlog.get_logger()


class IgnoredFieldWarnings:
    def __init__(self, runtime: Runtime[PoolScalerSettings], templates: Cache[Declared]) -> None:
        self._runtime = runtime
        self._templates = templates
        self.loop = runtime.reconciler(self._warn, name="ignored-fields", keys=self._keys)
        templates.on_change(self._on_change)

    def _on_change(self, old: Declared | None, new: Declared | None) -> None:
        if new and (old is None or (old.uid, old.generation) != (new.uid, new.generation)):
            self.loop.enqueue(new.key)

    def _keys(self) -> list[Key]:
        return [template.key for template in self._templates.values() if ignored_fields(template.spec)]

    async def _warn(self, key: Key) -> float | None:
        template = self._templates.get(key)
        if template and (fields := ignored_fields(template.spec)):
            try:
                with contextlib.suppress(Conflict):
                    await self._runtime.kube(key.cluster).create(
                        EVENTS, _event(template, fields, time.time())
                    )
            except (Unavailable, Denied):
                return time.time() + RETRY_SECONDS
            except KubeError as error:
                log.info("dropped a Kubernetes Event", template=str(key), error=str(error))
        return None


def _event(template: Declared, fields: tuple[str, ...], now: float) -> Json:
    """Its name follows from what it says, so neither a later edit nor another leader writes it again."""
    _, namespace, name = template.key
    [condition] = conditions.ignored_fields_conditions({}, fields, now)
    suffix = hashlib.sha256(" ".join((template.uid, *fields)).encode()).hexdigest()[:10]
    return {
        "metadata": {
            "namespace": namespace,
            "name": f"{name[:200].rstrip('.-')}-{suffix}",
        },
        "involvedObject": {
            "apiVersion": names.SANDBOX_TEMPLATES.api_version,
            "kind": "SandboxTemplate",
            "namespace": namespace,
            "name": name,
            "uid": template.uid,
        },
        "type": "Warning",
        "reason": condition["type"],
        "message": condition["message"],
        "count": 1,
        "firstTimestamp": format_time(now),
        "lastTimestamp": format_time(now),
        "source": {"component": COMPONENT},
    }

"""Names the fields that we do not act on in an Event on their SandboxTemplate, which has no status."""

import contextlib
import hashlib
import time
from collections.abc import Callable

import structlog

from sandfleet.kube import Conflict, Denied, Json, Key, Kube, KubeError, Unavailable
from sandfleet.kube.resource import EVENTS
from sandfleet.messages.base import format_time
from sandfleet.resources import conditions, names
from sandfleet.resources.declared import Declared
from sandfleet.resources.sandboxes.unhonoured import ignored_fields
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import Signal

RETRY_SECONDS = 2

log = structlog.get_logger()


class IgnoredFieldWarnings:
    def __init__(self, templates: Cache[Declared], kube: Callable[[str], Kube]) -> None:
        self._templates = templates
        self._kube = kube
        self.due: Signal[[Key]] = Signal()

    def on_change(self, old: Declared | None, new: Declared | None) -> None:
        if new and (old is None or (old.uid, old.generation) != (new.uid, new.generation)):
            self.due.emit(new.key)

    def keys(self) -> list[Key]:
        return [template.key for template in self._templates.values() if ignored_fields(template.spec)]

    async def warn(self, key: Key) -> float | None:
        template = self._templates.get(key)
        if template and (fields := ignored_fields(template.spec)):
            try:
                with contextlib.suppress(Conflict):
                    await self._kube(key.cluster).create(EVENTS, _event(template, fields, time.time()))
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
        "source": {"component": "sandfleet-pool-scaler"},
    }

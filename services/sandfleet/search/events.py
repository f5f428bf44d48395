"""The lines of a watch's reply."""

import secrets

from sandfleet.inventory.model import CLUSTER_ANNOTATION, ResourceType
from sandfleet.inventory.rows import dump, key_of, load
from sandfleet.kube import Json
from sandfleet.search.rendering import Form, Renderer
from sandfleet.search.status import Refusal

OWN_VERSION_ANNOTATION = "sandfleet.io/cluster-resource-version"
INITIAL_EVENTS_END = {"k8s.io/initial-events-end": "true"}

# Where each watch puts its version in an object that is rendered once for all. No object can know it.
_VERSION_MARK = secrets.token_hex(16)


class Stored:
    """An object at one moment, which all watches share."""

    def __init__(self, body: str) -> None:
        self.obj: Json = load(body)
        self.cluster: str = self.obj["metadata"]["annotations"][CLUSTER_ANNOTATION]
        self.key = key_of(self.obj)
        """Its namespace and name."""
        self.own_version = str(self.obj["metadata"].get("resourceVersion", ""))
        self.rendered: dict[str, list[bytes]] = {}


class EventWriter:
    """Clients resume from the resourceVersion of the last object, so in an event that must be ours."""

    def __init__(self, renderer: Renderer, type_: ResourceType) -> None:
        self._renderer = renderer
        self._type = type_
        self._form = repr((renderer, type_.columns))

    def event(self, kind: bytes, stored: Stored, version: str) -> bytes:
        if not (parts := stored.rendered.get(self._form)):
            metadata = stored.obj["metadata"]
            annotations = metadata["annotations"] | {OWN_VERSION_ANNOTATION: stored.own_version}
            metadata = metadata | {"resourceVersion": _VERSION_MARK, "annotations": annotations}
            body = self._renderer.changed(self._type, stored.obj | {"metadata": metadata})
            parts = stored.rendered[self._form] = body.split(_VERSION_MARK.encode())
        return _line(kind, version.encode().join(parts))

    def bookmark(self, version: str, *, ends_initial_events: bool = False) -> bytes:
        metadata: Json = {"resourceVersion": version}
        if ends_initial_events:
            metadata["annotations"] = INITIAL_EVENTS_END
        if self._renderer.form is Form.TABLE:
            return _line(b"BOOKMARK", self._renderer.listing(self._type, [], metadata))
        empty = {"apiVersion": self._type.resource.api_version, "kind": self._type.kind, "metadata": metadata}
        return _line(b"BOOKMARK", self._renderer.changed(self._type, empty))


def error_event(refusal: Refusal) -> bytes:
    return _line(b"ERROR", dump(refusal.status()))


def _line(kind: bytes, body: bytes) -> bytes:
    return b'{"type":"%b","object":%b}\n' % (kind, body)

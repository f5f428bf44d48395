"""Gives a shard its own copy of the operator's leader lock. Pure.

Answers keep the copy's name, so a client may send either name, in the path and in the body.
"""

import contextlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import orjson
import yaml

from sandfleet.kube.refusals import Refusal
from sandfleet.kube.yaml_reading import Loader, YamlError, read_yaml
from sandfleet.messages.shards import ShardSpec, shard_lock
from sandfleet.shard_proxy.calls import Call
from sandfleet.shard_proxy.protobuf import replaced_at, values_at

LEADER_ANNOTATION = "control-plane.alpha.kubernetes.io/leader"
PROTOBUF = "application/vnd.kubernetes.protobuf"

_LOCK_RESOURCES = {("coordination.k8s.io", "leases"), ("", "configmaps"), ("", "endpoints")}
_MAGIC = b"k8s\0"
# Field numbers, starting from the envelope, whose second field is the object.
_NAME, _ANNOTATIONS, _LEASE_HOLDER = (2, 1, 1), (2, 1, 12), (2, 2, 1)
_ENTRY_KEY, _ENTRY_VALUE = (1,), (2,)


class Write(NamedTuple):
    """A request's body after rewriting, and the lock's holder that it names."""

    body: bytes
    is_of_lock: bool = False
    holder: str | None = None


@dataclass(frozen=True)
class Lock:
    """The operator's leader lock, and the shard's copy of it."""

    name: str
    copy: str
    call: Call

    @classmethod
    def touched_by(cls, call: Call, spec: ShardSpec, namespace: str) -> "Lock | None":
        """Whether a create touches it shows only in the body."""
        is_in_reach = (call.resource.group, call.resource.plural) in _LOCK_RESOURCES
        if not spec.lock or not is_in_reach or call.namespace != namespace or call.subresource:
            return None
        lock = cls(spec.lock, shard_lock(spec.lock, spec.shard), call)
        if call.verb == "create" and not call.name:
            return lock
        is_named = call.name in (lock.name, lock.copy)
        return lock if is_named and call.verb in ("get", "update", "patch", "delete") else None

    @property
    def path(self) -> str:
        return self.call.resource.path(self.call.namespace, self.copy if self.call.name else "")

    def rewrite(self, body: bytes, content_type: str) -> Write:
        if not self.call.name and self.name.encode() not in body:
            return Write(body)
        try:
            if content_type == PROTOBUF:
                return self._in_protobuf(body)
            if content_type.endswith("json"):
                return self._in_document(body, orjson.loads(body))
            if content_type.endswith("yaml"):
                return self._in_yaml(body)
        except (ValueError, TypeError, KeyError, YamlError, yaml.YAMLError, RecursionError):
            raise Refusal(400, f"this write of the lock {self.name} is not valid {content_type}") from None
        raise Refusal(415, f"write the lock {self.name} as JSON, YAML or protobuf, not as {content_type}")

    def _is_meant(self, name_in_body: object) -> bool:
        return bool(self.call.name) or name_in_body in (self.name, self.copy)

    def _in_document(self, body: bytes, document: Any) -> Write:
        if isinstance(document, list):
            return self._in_json_patch(document)
        name = _dig(document, "metadata", "name")
        if not self._is_meant(name):
            return Write(body)
        if name == self.name:
            document["metadata"]["name"] = self.copy
            body = orjson.dumps(document)
        return Write(body, True, _holder_in(document))

    def _in_yaml(self, body: bytes) -> Write:
        with contextlib.suppress(ValueError):
            return self._in_document(body, orjson.loads(body))  # Most clients send JSON under this name.
        text = body.decode("utf-8-sig")
        document = read_yaml(text)
        name = _dig(document, "metadata", "name")
        if not self._is_meant(name):
            return Write(body)
        if name == self.name:
            # In place, since writing the document again would change its times and numbers.
            node: Any = yaml.compose(text, Loader)
            for field in ("metadata", "name"):
                node = {key.value: value for key, value in node.value}[field]
            start, end = node.start_mark.index, node.end_mark.index
            body = (text[:start] + text[start:end].replace(self.name, self.copy) + text[end:]).encode()
        return Write(body, True, _holder_in(document))

    def _in_json_patch(self, operations: list[Any]) -> Write:
        holder = None
        for operation in operations:
            path, value = _dig(operation, "path"), _dig(operation, "value")
            if (path, value) == ("/metadata/name", self.name):
                operation["value"] = self.copy
            elif path == "/metadata" and _dig(value, "name") == self.name:
                value["name"] = self.copy
            if isinstance(path, str) and operation.get("op") in ("add", "replace"):
                for key in reversed(path.split("/")[1:]):
                    value = {key.replace("~1", "/").replace("~0", "~"): value}
                holder = _holder_in(value) or holder
        return Write(orjson.dumps(operations), True, holder)

    def _in_protobuf(self, body: bytes) -> Write:
        if not body.startswith(_MAGIC):
            raise ValueError("not Kubernetes' envelope")
        message = body.removeprefix(_MAGIC)
        name = _text_at(message, _NAME)
        if not self._is_meant(name):
            return Write(body)
        if name == self.name:
            body = _MAGIC + replaced_at(message, _NAME, self.copy.encode())
        if self.call.resource.plural == "leases":
            return Write(body, True, _text_at(message, _LEASE_HOLDER) or None)
        entries = values_at(message, _ANNOTATIONS)
        annotations = {_text_at(entry, _ENTRY_KEY): _text_at(entry, _ENTRY_VALUE) for entry in entries}
        return Write(body, True, _holder_in({"metadata": {"annotations": annotations}}))


def _holder_in(document: Any) -> str | None:
    holder = _dig(document, "spec", "holderIdentity")
    if not holder and isinstance(record := _dig(document, "metadata", "annotations", LEADER_ANNOTATION), str):
        with contextlib.suppress(ValueError):
            holder = _dig(orjson.loads(record), "holderIdentity")
    return holder if holder and isinstance(holder, str) else None


def _dig(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _text_at(message: bytes, path: tuple[int, ...]) -> str:
    return [b"", *values_at(message, path)][-1].decode(errors="replace")

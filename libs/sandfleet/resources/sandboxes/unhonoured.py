"""The fields of a pool, a template or a Sandbox that would have no effect. Pure."""

from collections.abc import Iterator

from sandfleet.kube import Json
from sandfleet.messages.labels import is_reserved, quoted
from sandfleet.resources.names import SANDBOX_TEMPLATES
from sandfleet.resources.sandboxes.features import agent_of
from sandfleet.resources.schemas.sandbox_models import AGENT_RUNTIME

MAX_FIELDS_SHOWN = 8
_PASSED_ON = ("labels", "annotations")
# The rest of Kubernetes' ObjectMeta.
_OUR_METADATA = (
    *("name", "generateName", "namespace", "finalizers", "ownerReferences", "uid", "resourceVersion"),
    *("generation", "creationTimestamp", "managedFields", "selfLink"),
)


def unsupported_fields(spec: Json) -> list[str]:
    """Returns the OpenKruise fields that we ignore. The CRDs' rules keep most out of newer objects."""
    kept = set() if agent_of(spec) is None else {"memory", "filesystem"}
    found = ["persistentContents"] if set(spec.get("persistentContents") or ()) - kept else []
    found += [name for name in ("upgradePolicy", "lifecycle") if spec.get(name)]
    if any(runtime.get("name") != AGENT_RUNTIME for runtime in spec.get("runtimes") or ()):
        found.append("runtimes")
    if spec.get("pauseStrategy", {}).get("type", "Stop") != "Stop":
        found.append("pauseStrategy")
    ours = SANDBOX_TEMPLATES.api_version
    if spec.get("templateRef", {}).get("apiVersion", ours) != ours:
        found.append("templateRef.apiVersion")
    return [f"spec.{name}" for name in found]


def unknown_fields(spec: Json) -> list[str]:
    """Returns the misplaced fields of a template. The API server judges what is inside its `spec`."""
    found = []
    for path, kind, embedded in _embedded(spec):
        known = {"apiVersion": "v1", "kind": kind}
        found += [
            _joined(path, name)
            for name in _given(embedded)
            if name not in ("metadata", "spec") and embedded[name] != known.get(name)
        ]
        found += [
            _joined(f"{path}.metadata", name)
            for name in _given(embedded.get("metadata"))
            if name not in (*_PASSED_ON, *_OUR_METADATA)
        ]
    return found[:MAX_FIELDS_SHOWN]


def reserved_fields(spec: Json) -> list[str]:
    """The parts of a template's metadata that only Sandfleet sets."""
    found = []
    for path, kind, embedded in _embedded(spec):
        meta = embedded.get("metadata")
        for name in _given(meta):
            if name in _PASSED_ON:
                keys = filter(is_reserved, _given(embedded["metadata"][name]))
                found += [f"{path}.metadata.{name}[{quoted(key)}]" for key in keys]
            elif name in _OUR_METADATA and (kind, name) != ("PersistentVolumeClaim", "name"):
                found.append(f"{path}.metadata.{name}")
    return found[:MAX_FIELDS_SHOWN]


def ignored_fields(spec: Json) -> tuple[str, ...]:
    return (*unsupported_fields(spec), *unknown_fields(spec), *reserved_fields(spec))


def _embedded(spec: Json) -> Iterator[tuple[str, str, Json]]:
    yield "spec.template", "Pod", spec.get("template") or {}
    for position, volume in enumerate(spec.get("volumeClaimTemplates") or ()):
        # What `kubectl get` shows of a StatefulSet has a status here, which asks for nothing.
        asked = {name: value for name, value in volume.items() if name != "status"}
        yield f"spec.volumeClaimTemplates[{position}]", "PersistentVolumeClaim", asked


def _given(fields: object) -> list[str]:
    """Tools write out empty fields, such as `creationTimestamp: null`. False and 0 are not empty."""
    entries = fields.items() if isinstance(fields, dict) else ()
    return [name for name, value in entries if value not in (None, {}, [])]


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if name.isidentifier() and len(name) <= 63 else f"{path}[{quoted(name)}]"

"""The objects that a pod, an Ingress, a pool or a template refers to."""

from collections.abc import Iterator
from typing import Any, NamedTuple

_REFERENCES = {
    **dict.fromkeys(("configMap", "configMapRef", "configMapKeyRef"), "configmap"),
    **dict.fromkeys(("secret", "secretRef", "secretKeyRef", "nodePublishSecretRef"), "secret"),
    **dict.fromkeys(("imagePullSecrets", "azureFile", "tls"), "secret"),
    "templateRef": "sandboxtemplate",
}


class Reference(NamedTuple):
    kind: str
    name: str


def references_in(part: Any) -> Iterator[Reference]:
    """Searches a spec at any depth, since that of a pool or a template has no schema."""
    for field, value in part.items() if isinstance(part, dict) else enumerate(part):
        if kind := _REFERENCES.get(str(field)):
            for reference in value if isinstance(value, list) else [value]:
                name = (
                    reference.get("secretName") or reference.get("name")
                    if isinstance(reference, dict)
                    else None
                )
                if isinstance(name, str):
                    yield Reference(kind, name)
        elif isinstance(value, dict | list):
            yield from references_in(value)

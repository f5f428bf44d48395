"""The objects that a pod, an Ingress, a pool or a template refers to. Pure."""

from collections.abc import Iterator
from typing import Any, NamedTuple

_REFERENCES = {
    **dict.fromkeys(("configMap", "configMapRef", "configMapKeyRef"), "configmap"),
    **dict.fromkeys(("secret", "secretRef", "secretKeyRef", "nodePublishSecretRef"), "secret"),
    **dict.fromkeys(("imagePullSecrets", "azureFile", "tls"), "secret"),
    "templateRef": "sandboxtemplate",
}


class Need(NamedTuple):
    kind: str
    name: str


def needs_in(part: Any) -> Iterator[Need]:
    """Of a spec. That of a pool or a template is schemaless."""
    for field, value in part.items() if isinstance(part, dict) else enumerate(part):
        if kind := _REFERENCES.get(str(field)):
            for reference in value if isinstance(value, list) else [value]:
                name = (
                    reference.get("secretName") or reference.get("name")
                    if isinstance(reference, dict)
                    else None
                )
                if isinstance(name, str):
                    yield Need(kind, name)
        elif isinstance(value, dict | list):
            yield from needs_in(value)

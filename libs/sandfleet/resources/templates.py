"""From a pool's template to a Sandbox."""

import hashlib
import secrets
from dataclasses import dataclass

import orjson

from sandfleet.kube import Json, Kube
from sandfleet.messages.labels import check_key, check_value, is_subdomain, quoted, without_reserved
from sandfleet.resources import names
from sandfleet.resources.models import ignored_fields

# No vowels, so that a generated name spells no word.
_NAME_ALPHABET = "bcdfghjklmnpqrstvwxz2456789"
_SUFFIX_CHARS = 8


class InvalidSpec(ValueError):
    """Nothing can be made from this spec until somebody edits it."""


class MissingTemplate(InvalidSpec):
    pass


@dataclass(frozen=True)
class Template:
    pod: Json
    reference: str | None = None
    ignored: tuple[str, ...] = ()

    @property
    def revision(self) -> str:
        """Stored on members: changing how it is computed would replace every pool."""
        return hashlib.sha256(orjson.dumps(self.pod, option=orjson.OPT_SORT_KEYS)).hexdigest()[:10]


def referenced_name(spec: Json) -> str | None:
    """The SandboxTemplate that `spec` names, if it names one."""
    reference = spec.get("templateRef")
    if reference is None:
        return None
    if "template" in spec:
        raise InvalidSpec("give spec.template or spec.templateRef, not both")
    if reference.get("kind", "SandboxTemplate") != "SandboxTemplate":
        raise InvalidSpec(f"spec.templateRef.kind is {quoted(reference['kind'])}, not SandboxTemplate")
    if not is_subdomain(reference["name"]):
        raise InvalidSpec(f"spec.templateRef.name {quoted(reference['name'])} is not a Kubernetes name")
    return str(reference["name"])


def template_of(spec: Json, referenced_spec: Json | None) -> Template:
    name = referenced_name(spec)
    if name is None:
        return Template(_checked(spec.get("template")), None, ignored_fields(spec))
    if referenced_spec is None:
        raise MissingTemplate(f"SandboxTemplate {name} does not exist")
    return Template(_checked(referenced_spec.get("template")), name, ignored_fields(referenced_spec | spec))


async def fetch_template(kube: Kube, namespace: str, spec: Json) -> Template:
    """The template of a Sandbox or SandboxSet, following its reference at the API server."""
    name = referenced_name(spec)
    referenced = name and await kube.get(names.SANDBOX_TEMPLATES, namespace, name)
    return template_of(spec, referenced["spec"] if referenced else None)


def member_name(pool: str) -> str:
    return f"{pool}-{''.join(secrets.choice(_NAME_ALPHABET) for _ in range(_SUFFIX_CHARS))}"


def sandbox_from(template: Template, namespace: str, pool: str, name: str) -> Json:
    """An unclaimed Sandbox that nothing owns yet."""
    meta = template.pod.get("metadata") or {}
    labels = without_reserved(meta.get("labels") or {}) | {
        names.POOL_LABEL: pool,
        names.TEMPLATE_LABEL: (template.reference or pool)[:63].rstrip("-."),
        names.CLAIMED_LABEL: "false",
        names.REVISION_LABEL: template.revision,
    }
    annotations = without_reserved(meta.get("annotations") or {})
    return {
        "apiVersion": names.SANDBOXES.api_version,
        "kind": "Sandbox",
        "metadata": {"namespace": namespace, "name": name, "labels": labels, "annotations": annotations},
        "spec": {"template": template.pod},
    }


def _checked(pod: Json | None) -> Json:
    """The template is schemaless, so check the parts that we read. The API server judges the rest."""
    if not pod:
        raise InvalidSpec("give spec.template or spec.templateRef")
    containers = pod["spec"].get("containers") if isinstance(pod.get("spec"), dict) else None
    if not isinstance(containers, list) or not containers:
        raise InvalidSpec("spec.template.spec.containers must list at least one container")
    try:
        orjson.dumps([[[pod]]])
    except orjson.JSONEncodeError:
        raise InvalidSpec("spec.template is nested too deeply") from None
    meta = pod.get("metadata") or {}
    for field in ("labels", "annotations"):
        entries = (meta.get(field) or {}) if isinstance(meta, dict) else None
        if not isinstance(entries, dict) or not all(isinstance(value, str) for value in entries.values()):
            raise InvalidSpec(f"spec.template.metadata.{field} must map text to text; put numbers in quotes")
        try:
            for key, value in entries.items():
                check_key(key.lower() if field == "annotations" else key)
                check_value(key, value if field == "labels" else "")
        except ValueError as error:
            raise InvalidSpec(f"spec.template.metadata.{field}: {error}") from None
    return pod

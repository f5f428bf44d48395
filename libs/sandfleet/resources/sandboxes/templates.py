"""From a pool's template to a Sandbox."""

import hashlib
import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import orjson

from sandfleet.envd.pod import BUNDLE_DIRECTORY
from sandfleet.kube import Json, Kube
from sandfleet.messages.labels import (
    check_key,
    check_value,
    is_dns_label,
    is_subdomain,
    quoted,
    without_reserved,
)
from sandfleet.resources import names
from sandfleet.resources.sandboxes import firewall_needs
from sandfleet.resources.sandboxes.criu import unmet_needs, uses_criu
from sandfleet.resources.sandboxes.features import agent_of, injects_agent
from sandfleet.resources.sandboxes.firewall import why_malformed
from sandfleet.resources.sandboxes.unhonoured import ignored_fields, reserved_fields, unknown_fields
from sandfleet.resources.schemas.sandbox_models import AGENT_RUNTIME

# No vowels, so that a generated name spells no word.
_NAME_ALPHABET = "bcdfghjklmnpqrstvwxz2456789"
_SUFFIX_CHARS = 8
MAX_VOLUMES = 16
# It reaches the agent in one variable, and Linux allows 128 KiB for that.
MAX_PREPARATION_BYTES = 96 << 10


class InvalidSpec(ValueError):
    """Nothing can be made from this spec until somebody edits it."""


class MissingTemplate(InvalidSpec):
    pass


class UnknownField(InvalidSpec):
    def __init__(self, fields: Sequence[str], revision: str) -> None:
        super().__init__(
            f"{', '.join(fields)}: unknown field. A template holds metadata and spec, "
            "and the fields of its Pod or volume go under that spec"
        )
        self.revision = revision


@dataclass(frozen=True)
class Template:
    """A checked template, from which sandboxes are made."""

    pod: Json
    reference: str | None = None
    ignored: tuple[str, ...] = ()
    volumes: Sequence[Json] = ()
    """Its volumeClaimTemplates."""
    agent: Json | None = None
    injected: bool = False
    """The agent comes from an image that only the pod keeper knows, so that an upgrade rolls no pool."""
    preparation: Json | None = None
    firewall: Json | None = None

    @property
    def revision(self) -> str:
        """Stored on sandboxes: changing how it is computed would replace every pool."""
        if self.firewall is not None:
            return digest(self.fields)
        if self.preparation is not None:
            return digest([self.pod, self.volumes, self.agent, self.injected, self.preparation])
        if self.injected:
            return digest([self.pod, self.volumes, self.agent, AGENT_RUNTIME])
        if self.agent is not None:
            return digest([self.pod, self.volumes, self.agent])
        return digest([self.pod, self.volumes] if self.volumes else self.pod)

    @property
    def fields(self) -> Json:
        """As the spec of a Sandbox has them."""
        return (
            {"template": self.pod}
            | ({"volumeClaimTemplates": self.volumes} if self.volumes else {})
            | ({"agent": self.agent} if self.agent is not None else {})
            | ({"runtimes": [{"name": AGENT_RUNTIME}]} if self.injected else {})
            | ({"preparation": self.preparation} if self.preparation is not None else {})
            | ({"firewall": self.firewall} if self.firewall is not None else {})
        )

    def check_honoured(self, *, in_use: bool) -> None:
        """Refuses what no Pod or volume would get. If a pool has it `in_use`, only what may do harm."""
        if unknown := unknown_fields(self.fields):
            raise UnknownField(unknown, self.revision)
        if not in_use and (reserved := reserved_fields(self.fields)):
            raise InvalidSpec(f"{', '.join(reserved)}: only Sandfleet sets this, so remove it")

    def check_for_pool(self, status: Json) -> None:
        self.check_honoured(
            in_use=self.revision in (status.get("updateRevision"), status.get("currentRevision"))
        )


def digest(value: object) -> str:
    return hashlib.sha256(orjson.dumps(value, option=orjson.OPT_SORT_KEYS)).hexdigest()[:10]


def containers_of(pod: object) -> list[Json]:
    """Of a Pod or a pod template, which is schemaless and so may be anything."""
    spec = pod.get("spec") if isinstance(pod, dict) else None
    containers = spec.get("containers") if isinstance(spec, dict) else None
    is_usable = isinstance(containers, list) and all(isinstance(each, dict) for each in containers)
    return containers if isinstance(containers, list) and is_usable else []


def images_of(pod: object) -> tuple[str, ...]:
    return tuple(sys.intern(str(container.get("image", ""))) for container in containers_of(pod))


def agent_container(pod: object, agent: Json) -> Json | None:
    wanted = agent.get("container")
    return next((each for each in containers_of(pod) if wanted in (None, each.get("name"))), None)


def with_image(pod: Json, image: str) -> Json:
    """The template with that image in its first container."""
    first, *others = pod["spec"]["containers"]
    return pod | {"spec": pod["spec"] | {"containers": [first | {"image": image}, *others]}}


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
    if name is not None:
        if referenced_spec is None:
            raise MissingTemplate(f"SandboxTemplate {name} does not exist")
        spec = referenced_spec | spec
    volumes = _checked_volumes(spec.get("volumeClaimTemplates") or [])
    pod = _checked(spec.get("template"))
    agent, injected = _checked_agent(agent_of(spec), pod), injects_agent(spec)
    if injected:
        _check_injectable(pod, agent_container(pod, agent or {}) or {})
    if uses_criu(agent):
        _check_criu(pod, agent_container(pod, agent or {}) or {}, injected)
    if (preparation := spec.get("preparation")) is not None:
        _check_preparation(preparation, agent, volumes)
    if (firewall := spec.get("firewall")) is not None:
        _check_firewall(firewall, pod, volumes)
    return Template(pod, name, ignored_fields(spec), volumes, agent, injected, preparation, firewall)


async def fetch_template(kube: Kube, namespace: str, spec: Json) -> Template:
    """The template of a Sandbox or SandboxSet, following its reference at the API server."""
    name = referenced_name(spec)
    referenced = name and await kube.get(names.SANDBOX_TEMPLATES, namespace, name)
    return template_of(spec, referenced["spec"] if referenced else None)


def warm_sandbox_name(pool: str) -> str:
    return f"{pool}-{''.join(secrets.choice(_NAME_ALPHABET) for _ in range(_SUFFIX_CHARS))}"


def sandbox_from(template: Template, namespace: str, pool: str, name: str, home: str | None = None) -> Json:
    """An unclaimed Sandbox that nothing owns yet. `home` is the hub's namespace that its own mirrors."""
    meta = template.pod.get("metadata") or {}
    labels = without_reserved(meta.get("labels") or {}) | {
        names.POOL_LABEL: pool,
        names.TEMPLATE_LABEL: (template.reference or pool)[:63].rstrip("-."),
        names.CLAIMED_LABEL: "false",
        names.REVISION_LABEL: template.revision,
    }
    annotations = without_reserved(meta.get("annotations") or {})
    if home not in (None, namespace):
        annotations[names.HOME_ANNOTATION] = str(home)
    return {
        "apiVersion": names.SANDBOXES.api_version,
        "kind": "Sandbox",
        "metadata": {"namespace": namespace, "name": name, "labels": labels, "annotations": annotations},
        "spec": template.fields,
    }


def _checked(pod: Json | None) -> Json:
    """The template is schemaless, so check the parts that we read. The API server judges the rest."""
    if not pod:
        raise InvalidSpec("give spec.template or spec.templateRef")
    if not containers_of(pod):
        raise InvalidSpec("spec.template.spec.containers must list at least one container")
    volumes = pod["spec"].get("volumes") or []
    if not isinstance(volumes, list) or not all(isinstance(volume, dict) for volume in volumes):
        raise InvalidSpec("spec.template.spec.volumes must be a list of volumes")
    _check_embedded(pod, "spec.template")
    return pod


def _checked_agent(agent: Json | None, pod: Json) -> Json | None:
    if agent is not None:
        container = agent_container(pod, agent)
        if container is None:
            raise InvalidSpec(f"spec.agent.container: the template has no {quoted(agent['container'])}")
        if not isinstance(container.get("env") or [], list):
            raise InvalidSpec("spec.template: the env of the agent's container must be a list")
    return agent


def _check_preparation(preparation: Json, agent: Json | None, volumes: list[Json]) -> None:
    if agent is None:
        raise InvalidSpec(f"spec.preparation needs the agent: add spec.agent, or the runtime {AGENT_RUNTIME}")
    if volumes and "snapshot" in preparation:
        raise InvalidSpec(
            "spec.preparation.snapshot rules out volumeClaimTemplates, which each restore would overwrite"
        )
    encoded, variables = orjson.dumps(preparation), preparation.get("env") or {}
    if len(encoded) > MAX_PREPARATION_BYTES:
        raise InvalidSpec(f"spec.preparation must be under {MAX_PREPARATION_BYTES >> 10} KiB as JSON")
    if any("\0" in str(text) for text in (*preparation.values(), *variables, *variables.values())):
        raise InvalidSpec("spec.preparation must hold no NUL character")
    if wrong := [name for name in variables if not name or "=" in name]:
        raise InvalidSpec(f"spec.preparation.env: the name {quoted(wrong[0])} must not be empty, nor hold =")


def _check_injectable(pod: Json, container: Json) -> None:
    def refuse(cause: str) -> NoReturn:
        raise InvalidSpec(f"spec.runtimes: {AGENT_RUNTIME} cannot be injected, because {cause}")

    for holder, field, key, ours in (
        (pod["spec"], "containers", "name", AGENT_RUNTIME),
        (pod["spec"], "initContainers", "name", AGENT_RUNTIME),
        (pod["spec"], "volumes", "name", AGENT_RUNTIME),
        (container, "volumeMounts", "mountPath", BUNDLE_DIRECTORY),
    ):
        entries = holder.get(field) or []
        if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
            refuse(f"the template's {field} must be a list of objects")
        if any(entry.get(key) == ours for entry in entries):
            refuse(f"one of the template's {field} has the {key} {ours}")
    match container.get("lifecycle") or {}:
        case {"postStart": {"exec": {"command": list()}}}:
            pass
        case dict(hooks) if not hooks.get("postStart"):
            pass
        case _:
            refuse("it starts from the container's postStart hook, which it can share only with an exec")


def _check_criu(pod: Json, container: Json, injected: bool) -> None:
    if needs := list(unmet_needs(pod["spec"], container, injected=injected)):
        raise InvalidSpec(f"spec.agent.criu needs {'; '.join(needs)}")


def _check_firewall(firewall: Json, pod: Json, volumes: list[Json]) -> None:
    if problem := why_malformed(firewall):
        raise InvalidSpec(problem)
    if needs := list(firewall_needs.unmet_needs(pod["spec"], [each["metadata"]["name"] for each in volumes])):
        raise InvalidSpec(f"spec.firewall needs {'; '.join(needs)}")


def _checked_volumes(volumes: list[Json]) -> list[Json]:
    if len(volumes) > MAX_VOLUMES:
        raise InvalidSpec(f"spec.volumeClaimTemplates may have at most {MAX_VOLUMES} entries")
    seen = set()
    for position, volume in enumerate(volumes):
        path = f"spec.volumeClaimTemplates[{position}]"
        _check_embedded(volume, path)
        name = (volume.get("metadata") or {}).get("name")
        if not isinstance(name, str) or not is_dns_label(name):
            raise InvalidSpec(f"{path}.metadata.name must be 1-63 lower-case letters, digits and -")
        if name in seen:
            raise InvalidSpec(f"{path}.metadata.name {name} is used twice")
        if not isinstance(volume.get("spec"), dict):
            raise InvalidSpec(f"{path}.spec must be the spec of a PersistentVolumeClaim")
        seen.add(name)
    return volumes


def _check_embedded(obj: Json, path: str) -> None:
    try:
        orjson.dumps([[[[obj]]]])
    except orjson.JSONEncodeError:
        raise InvalidSpec(f"{path} is nested too deeply") from None
    meta = obj.get("metadata") or {}
    for field in ("labels", "annotations"):
        entries = (meta.get(field) or {}) if isinstance(meta, dict) else None
        if not isinstance(entries, dict) or not all(isinstance(value, str) for value in entries.values()):
            raise InvalidSpec(f"{path}.metadata.{field} must map text to text; put numbers in quotes")
        try:
            for key, value in entries.items():
                check_key(key.lower() if field == "annotations" else key)
                check_value(key, value if field == "labels" else "")
        except ValueError as error:
            raise InvalidSpec(f"{path}.metadata.{field}: {error}") from None

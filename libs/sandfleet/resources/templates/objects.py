"""What caches keep of a Template and a TemplateBuild."""

import hashlib
from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Self

import orjson

from sandfleet.kube import HUB, Json, Key
from sandfleet.messages.base import parse_time
from sandfleet.messages.templates import is_build_id
from sandfleet.resources.names import TRACE_ANNOTATION
from sandfleet.resources.schemas.template_models import Environment, Recipe

# On a TemplateBuild: its creation, more precisely than Kubernetes notes it.
REGISTERED_AT_ANNOTATION = "sandfleet.io/registered-at"
_METADATA_BYTES = 2048


class TemplateId(NamedTuple):
    """Two owners may use one name."""

    namespace: str
    owner: str
    name: str

    @property
    def key(self) -> Key:
        """Of its Template. The name is also the value of its builds' `BUILD_OF_LABEL`."""
        digest = hashlib.sha256(f"{self.owner}/{self.name}".encode()).hexdigest()[:20]
        readable = self.name.replace("_", "-")[:42].strip("-")
        return Key(HUB, self.namespace, f"{readable}-{digest}".lstrip("-"))


class BuildPhase(StrEnum):
    WAITING = "Waiting"
    BUILDING = "Building"
    READY = "Ready"
    ERROR = "Error"


@dataclass(slots=True, kw_only=True)
class Template:
    key: Key
    uid: str
    version: int
    id: TemplateId
    created_at: float
    deleting: bool
    status: Json

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta, spec = obj["metadata"], obj["spec"]
        return cls(
            key=Key.of(cluster, obj),
            uid=meta["uid"],
            version=int(meta["resourceVersion"]),
            id=TemplateId(meta["namespace"], spec["owner"], spec["name"]),
            created_at=parse_time(meta["creationTimestamp"]) or 0,
            deleting="deletionTimestamp" in meta,
            status=obj.get("status", {}),
        )


@dataclass(slots=True, kw_only=True)
class BuildSummary:
    """As much of a TemplateBuild as is needed to resolve a reference."""

    key: Key
    uid: str
    version: int
    id: str
    """The object's name if that is a UUID, and otherwise its UID."""
    template: TemplateId
    created_at: float
    deleting: bool
    tags: dict[str, float]
    """When each was given."""
    cpu_count: int
    memory_mb: int
    phase: BuildPhase
    pool: str | None

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        meta, spec, status = obj["metadata"], obj["spec"], obj.get("status", {})
        made = meta.get("annotations", {}).get(REGISTERED_AT_ANNOTATION, meta["creationTimestamp"])
        created_at, tagged_at = parse_time(made) or 0, spec.get("taggedAt", {})
        return cls(
            key=Key.of(cluster, obj),
            uid=meta["uid"],
            version=int(meta["resourceVersion"]),
            id=meta["name"] if is_build_id(meta["name"]) else meta["uid"],
            template=TemplateId(meta["namespace"], spec["owner"], spec["template"]),
            created_at=created_at,
            deleting="deletionTimestamp" in meta,
            tags={tag: parse_time(tagged_at.get(tag)) or created_at for tag in spec["tags"]},
            cpu_count=spec["cpuCount"],
            memory_mb=spec["memoryMB"],
            phase=BuildPhase(status.get("phase", BuildPhase.WAITING)),
            pool=status.get("pool"),
        )

    @property
    def owner(self) -> str:
        return self.template.owner

    @property
    def is_ready(self) -> bool:
        return self.phase == BuildPhase.READY and self.pool is not None and not self.deleting

    @property
    def is_finished(self) -> bool:
        return self.phase in (BuildPhase.READY, BuildPhase.ERROR)


@dataclass(slots=True, kw_only=True)
class Build(BuildSummary):
    """A whole TemplateBuild."""

    template_uid: str | None = None
    """Of the Template that owns it, once one does."""
    changed_at: float = 0
    """When it was made, or last got or lost a tag."""
    removed_tags: tuple[str, ...] = ()
    """Those that it lost then."""
    size_bytes: int = 0
    recipe: Recipe | None = field(default=None, repr=False)
    step: str | None = None
    message: str | None = None
    started_at: float | None = None
    completed_at: float | None = None
    base: Environment | None = None
    build_pool: str | None = None
    log: str | None = None
    result: Environment | None = None
    trace: str | None = None
    """The `traceparent` of the request that started it."""

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        build, spec, status = super(Build, cls).read(cluster, obj), obj["spec"], obj.get("status", {})
        owners = obj["metadata"].get("ownerReferences", ())
        build.template_uid = next((each["uid"] for each in owners if each["kind"] == "Template"), None)
        tagged_at = spec.get("taggedAt", {})
        build.changed_at = max([build.created_at, *(parse_time(at) or 0 for at in tagged_at.values())])
        build.removed_tags = tuple(tagged_at.keys() - build.tags.keys())
        build.size_bytes = len(orjson.dumps([spec, status])) + _METADATA_BYTES
        build.recipe = Recipe.model_validate(spec["recipe"]) if "recipe" in spec else None
        build.step, build.message = status.get("step"), status.get("message")
        build.build_pool, build.log = status.get("buildPool"), status.get("log")
        build.started_at = parse_time(status.get("startTime"))
        build.completed_at = parse_time(status.get("completionTime"))
        build.base = Environment.model_validate(status["base"]) if "base" in status else None
        build.result = Environment.model_validate(status["result"]) if "result" in status else None
        build.trace = obj["metadata"].get("annotations", {}).get(TRACE_ANNOTATION)
        return build

    def about(self) -> dict[str, str | None]:
        """The fields by which an event about this build is found."""
        where = {"namespace": self.key.namespace, "pool": self.pool}
        return where | {"owner": self.owner, "object": f"TemplateBuild/{self.key.name}"}

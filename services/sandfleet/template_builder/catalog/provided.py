"""An administrator's pool, such as `base`, seen as a template with one ready build."""

import contextlib
import math
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Self

from sandfleet.kube import HUB, Json, Key
from sandfleet.messages import templates
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.templates import DEFAULT_TAG, BuildInfo, Reference, TagInfo, TemplateInfo
from sandfleet.resources.quantities import thousandths
from sandfleet.resources.sandboxes.features import agent_of
from sandfleet.resources.sandboxes.templates import agent_container
from sandfleet.resources.schemas.template_models import Environment
from sandfleet.resources.templates.objects import TemplateId
from sandfleet.template_builder.state import HubPool, State

_MIB = 1 << 20


@dataclass(frozen=True)
class Provided:
    pool: HubPool
    spec: Json
    """The one with its Pod: its own, or its SandboxTemplate's."""

    @classmethod
    def find(cls, state: State, template: TemplateId) -> Self | None:
        pool = state.pools.get(Key(HUB, template.namespace, template.name))
        if pool is None or pool.is_built or pool.deleting:
            return None
        is_visible = pool.spec.get("owner") in (None, template.owner)
        return cls(pool, state.template_spec_of(pool)) if is_visible else None

    def answers_to(self, reference: Reference) -> bool:
        return reference.tag in (None, DEFAULT_TAG) and reference.build in (None, self.pool.uid)

    def environment(self) -> Environment:
        """What a build from it starts with: its image and its plain variables, but none of its volumes."""
        container = self._container
        if not isinstance(container.get("image"), str):
            raise SandfleetError(Code.INVALID, f"the pool {self.pool.key.name} has no image to build from")
        variables = {
            each["name"]: each["value"]
            for each in container.get("env") or ()
            if "value" in each and not each["name"].startswith("SANDFLEET_")
        }
        secrets = [each["name"] for each in self.spec["template"]["spec"].get("imagePullSecrets") or ()]
        preparation = self.spec.get("preparation", {})
        own = {"image": container["image"], "provided": True, "pullSecrets": secrets or None}
        return Environment.model_validate(
            preparation | own | {"env": (variables | preparation.get("env", {})) or None}
        )

    def template_info(self) -> TemplateInfo:
        build = self.build_info()
        return TemplateInfo(
            name=build.template,
            namespace=build.namespace,
            is_pool=True,
            build=build,
            build_count=1,
            created_at=build.created_at,
            updated_at=build.created_at,
        )

    def build_info(self) -> BuildInfo:
        made, image = datetime.fromtimestamp(self.pool.created_at, UTC), self._container.get("image")
        return BuildInfo(
            id=self.pool.uid,
            template=self.pool.key.name,
            namespace=self.pool.key.namespace,
            state="ready",
            tags=[DEFAULT_TAG],
            cpu_count=self._limit("cpu", 1) or templates.DEFAULT_CPU_COUNT,
            memory_mb=self._limit("memory", _MIB) or templates.DEFAULT_MEMORY_MB,
            disk_mb=self._limit("ephemeral-storage", _MIB),
            image=image if isinstance(image, str) else None,
            pool=self.pool.key.name,
            created_at=made,
            updated_at=made,
            finished_at=made,
        )

    def tag_info(self) -> TagInfo:
        build = self.build_info()
        return TagInfo(tag=DEFAULT_TAG, build=build.id, ready_build=build.id, assigned_at=build.created_at)

    @property
    def _container(self) -> Json:
        return agent_container(self.spec.get("template"), agent_of(self.spec) or {}) or {}

    def _limit(self, resource: str, unit: int) -> int:
        """0 if it has none. The API server does not check a pool's Pod."""
        with contextlib.suppress(LookupError, TypeError, ValueError):
            return math.ceil(thousandths(self._container["resources"]["limits"][resource]) / 1000 / unit)
        return 0

"""What the service knows of templates, builds, pools and owners."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

from sandfleet.kube import HUB, Json, Key
from sandfleet.messages.base import parse_time
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources import names
from sandfleet.resources.declared import Declared
from sandfleet.resources.fleet.members import is_among
from sandfleet.resources.fleet.offloading import is_system_namespace
from sandfleet.resources.keys.revocation import Revocations
from sandfleet.resources.templates.objects import Build, Template
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.signals import KeyedLocks
from sandfleet.template_builder.policy import Policy, inherited_runtime_class
from sandfleet.template_builder.settings import TemplateBuilderSettings


@dataclass(slots=True)
class HubPool(Declared):
    """A SandboxSet of the hub."""

    is_built: bool = False
    """It is a template's or a build's. Any other is an administrator's."""
    created_at: float = 0

    @classmethod
    def read(cls, cluster: str, obj: Json) -> Self:
        pool, meta = super(HubPool, cls).read(cluster, obj), obj["metadata"]
        pool.is_built = names.BUILT_LABEL in meta.get("labels", {}) and "owner" in pool.spec
        pool.created_at = parse_time(meta["creationTimestamp"]) or 0
        return pool


class State:
    def __init__(self, runtime: Runtime[TemplateBuilderSettings]) -> None:
        self.settings = settings = runtime.settings
        self.hub = runtime.kube(HUB)
        self.templates = runtime.cache(names.TEMPLATES, Template.read, where=HUB.__eq__)
        self.builds = runtime.cache(names.TEMPLATE_BUILDS, Build.read, where=HUB.__eq__)
        self.pools = runtime.cache(names.SANDBOX_SETS, HubPool.read, where=HUB.__eq__)
        self.pod_templates = runtime.cache(names.SANDBOX_TEMPLATES, Declared.read, where=HUB.__eq__)
        self.owners = runtime.cache(names.SANDBOX_OWNERS, Declared.read, where=HUB.__eq__)
        self.builds_of = self.builds.index(lambda build: build.template)
        self.builds_at = self.builds.index(lambda build: build.template.key)
        self.builds_by_id = self.builds.index(lambda build: (build.key.namespace, build.id))
        self.templates_of = self.templates.index(lambda template: template.id.owner)
        self.unfinished_of = self.builds.index(lambda build: None if build.is_finished else build.owner)
        self.provided_in = self.pools.index(lambda pool: None if pool.is_built else pool.key.namespace)
        self.build_bytes: Counter[str] = Counter()
        """Of each owner's TemplateBuilds."""
        self.builds.on_change(self._count_bytes)
        self.template_locks: KeyedLocks[Key] = KeyedLocks()
        self._owner_objects = self.owners.index(lambda each: each.spec.get("owner", each.key.name))
        self._default_policy = Policy(
            allowed_images=tuple(_entries(settings.default_allowed_images)),
            max_cpu_count=settings.default_max_cpu_count,
            max_memory_mb=settings.default_max_memory_mb,
            disk_mb=settings.default_disk_mb,
            runtime_class_name=settings.default_runtime_class_name,
            max_templates=settings.default_max_templates,
            max_builds=settings.default_max_builds,
            agent_pull_secrets=tuple(_entries(settings.agent_pull_secrets)),
            isolating_runtime_classes=tuple(_entries(settings.isolating_runtime_classes)),
        )

    def stated_policy(self, owner: str) -> Policy:
        """By its SandboxOwner and the flags alone."""
        spec = self._owner_spec(owner)
        return self._default_policy.overridden_by(spec) if "templates" in spec else self._default_policy

    def policy(self, owner: str, namespace: str) -> Policy:
        policy = self.stated_policy(owner)
        if policy.runtime_class_name is not None:
            return policy
        pools = [
            (pool.spec.get("owner"), str(self.pod_of(pool).get("runtimeClassName") or ""))
            for pool in self.provided_in[namespace]
        ]
        return replace(policy, runtime_class_name=inherited_runtime_class(owner, pools))

    def room_used_by(self, owner: str) -> float:
        """The share of `--max-build-megabytes` that its TemplateBuilds fill."""
        return self.build_bytes[owner] / (self.settings.max_build_megabytes << 20)

    def names_namespaces(self, owner: str) -> bool:
        return "namespaces" in self._owner_spec(owner)

    def check_access(self, owner: str, namespace: str) -> None:
        """By the owner's SandboxOwner. `DefaultNamespaces` has the rule for one that names none."""
        spec = self._owner_spec(owner)
        if Revocations.read(spec).closed:
            message = f"{owner} was removed; `sandfleet owners add` admits it again"
            raise SandfleetError(Code.FORBIDDEN, message)
        if is_system_namespace(namespace, self.settings.system_namespace):
            raise SandfleetError(Code.FORBIDDEN, f"{namespace} is a system namespace, and takes no templates")
        patterns = spec.get("namespaces", ["*"])
        if not is_among(namespace, patterns):
            allowed = ", ".join(pattern for pattern in patterns if pattern != "-") or "none"
            message = f"{owner} may not have templates in namespace {namespace}; its namespaces: {allowed}"
            raise SandfleetError(Code.FORBIDDEN, message)

    def template_spec_of(self, pool: HubPool) -> Json:
        """Returns the spec that holds the pool's Pod: its own, or its SandboxTemplate's."""
        if reference := pool.spec.get("templateRef"):
            referred = self.pod_templates.get(Key(HUB, pool.key.namespace, reference["name"]))
            return referred.spec if referred else {}
        return pool.spec

    def pod_of(self, pool: HubPool) -> Json:
        spec = self.template_spec_of(pool).get("template", {}).get("spec")
        return spec if isinstance(spec, dict) else {}

    def _count_bytes(self, old: Build | None, new: Build | None) -> None:
        if old:
            self.build_bytes[old.owner] -= old.size_bytes
        if new:
            self.build_bytes[new.owner] += new.size_bytes
        elif old and not self.build_bytes[old.owner]:
            del self.build_bytes[old.owner]

    def _owner_spec(self, owner: str) -> Json:
        """Of several SandboxOwners, the first by name counts, as in the claimer."""
        declared = min(self._owner_objects[owner], key=lambda each: each.key, default=None)
        return declared.spec if declared else {}


def _entries(text: str) -> list[str]:
    return [entry.strip() for entry in text.split(",") if entry.strip()]

"""What an owner's templates may be. Pure."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from sandfleet.kube import Json
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import quoted
from sandfleet.messages.templates import sizes_problem
from sandfleet.resources.schemas.template_models import Environment, TemplatePolicy

DOCKER_HUB = "docker.io"
_COMPONENT = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*"
_IMAGE = re.compile(
    rf"[A-Za-z0-9][A-Za-z0-9.-]*(?::[0-9]{{1,5}})?(?:/{_COMPONENT})+"
    r"(?::[A-Za-z0-9_][A-Za-z0-9_.-]{0,127})?(?:@sha(?:256|512):[0-9a-f]{64,128})?"
)


@dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    allowed_images: tuple[str, ...]
    max_cpu_count: int
    max_memory_mb: int
    disk_mb: int
    runtime_class_name: str | None
    max_templates: int
    max_builds: int
    agent_pull_secrets: tuple[str, ...] = ()
    isolating_runtime_classes: tuple[str, ...] = ()

    def overridden_by(self, spec: Json) -> "Policy":
        """By the fields that a SandboxOwner sets under `templates`."""
        own = TemplatePolicy.model_validate(spec.get("templates", {}))
        given = own.model_dump(by_alias=False, exclude_none=True)
        given.pop("max_bytes", None)  # The snapshot keeper enforces that.
        if "allowed_images" in given:
            given["allowed_images"] = tuple(given["allowed_images"])
        return replace(self, **given)

    def check_sizes(self, cpu_count: int, memory_mb: int) -> None:
        if problem := sizes_problem(cpu_count, memory_mb):
            raise SandfleetError(Code.INVALID, problem)
        for name, asked, most in (
            ("cpuCount", cpu_count, self.max_cpu_count),
            ("memoryMB", memory_mb, self.max_memory_mb),
        ):
            if asked > most:
                raise SandfleetError(Code.INVALID, f"{name} is {asked}, but your limit is {most}")

    def check_templates(self, owner: str, count: int, *, is_new: bool) -> None:
        """An owner that has too many may still build those, unless it may have none."""
        if not self.max_templates or (is_new and count >= self.max_templates):
            message = f"{owner} may have {self.max_templates} templates"
            raise SandfleetError(Code.QUOTA_EXCEEDED, message, retryable=False)

    def check_image(self, environment: Environment) -> None:
        if environment.provided:
            return
        image = full_name(environment.image)
        if not _IMAGE.fullmatch(image):
            raise SandfleetError(Code.INVALID, f"{quoted(environment.image)} is not an image reference")
        if not any(_matches(repository_of(image), pattern) for pattern in self.allowed_images):
            allowed = ", ".join(self.allowed_images) or "none"
            raise SandfleetError(
                Code.FORBIDDEN, f"the image {image} is not among your allowedImages, which are: {allowed}"
            )


def inherited_runtime_class(owner: str, pools: Collection[tuple[str | None, str]]) -> str | None:
    """`pools` has the owner, if any, and the runtime class of each of the administrator's pools.

    An administrator who confines every pool that is open to an owner has not meant to offer a way around
    that. For an owner to which none is open, all count.
    """
    own = [runtime_class for whose, runtime_class in pools if whose in (None, owner)]
    classes = own or [runtime_class for _, runtime_class in pools]
    return min(classes) if classes and all(classes) else None


def full_name(image: str) -> str:
    """Returns it with its registry, as a container runtime reads it: `python` is docker.io/library/python."""
    first, slash, rest = image.partition("/")
    names_registry = slash and (
        "." in first or ":" in first or first == "localhost" or first != first.lower()
    )
    registry, path = (first, rest) if names_registry else (DOCKER_HUB, image)
    if registry in (DOCKER_HUB, f"index.{DOCKER_HUB}"):
        return f"{DOCKER_HUB}/{path if '/' in path else f'library/{path}'}"
    return f"{registry}/{path}"


def repository_of(image: str) -> str:
    """Returns its full name, without tag and digest."""
    folder, _, name = full_name(image).partition("@")[0].rpartition("/")
    return f"{folder}/{name.partition(':')[0]}"


def _matches(repository: str, pattern: str) -> bool:
    """Only a last ** crosses a /, so no pattern for a registry matches a path in another."""
    parts, wanted = repository.split("/"), pattern.replace("[", "[[]").replace("?", "[?]").split("/")
    if wanted[-1] == "**":
        parts = parts[: len(wanted)]
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))

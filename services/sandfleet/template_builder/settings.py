import re

from pydantic import Field, field_validator

from sandfleet.messages import templates
from sandfleet.resources.schemas.template_models import REPOSITORIES_PATTERN
from sandfleet.runtime.settings import KubeSettings

# No cloud's private registries: a node pulls from those with its own identity.
PUBLIC_REGISTRIES = (
    *("docker.io", "ghcr.io", "quay.io", "registry.gitlab.com"),
    *("public.ecr.aws", "mcr.microsoft.com", "nvcr.io", "registry.k8s.io"),
)


class TemplateBuilderSettings(KubeSettings):
    default_allowed_images: str = ",".join(f"{registry}/**" for registry in PUBLIC_REGISTRIES)
    """Repositories to build from, comma-separated. * matches no /, and a last ** anything."""
    default_max_cpu_count: int = Field(default=8, ge=1, le=templates.MAX_CPU_COUNT)
    """The most CPUs that a build may ask for."""
    default_max_memory_mb: int = Field(default=16384, ge=templates.MIN_MEMORY_MB, le=templates.MAX_MEMORY_MB)
    """The most memory that a build may ask for, in MiB."""
    default_disk_mb: int = Field(default=10240, ge=1024)
    """How much each sandbox of a template may write, in MiB."""
    default_runtime_class_name: str | None = None
    """The RuntimeClass of builds and their sandboxes. By default that of the namespace's pools that are
    open to the owner, if they all have one."""
    isolating_runtime_classes: str = ""
    """RuntimeClasses, comma-separated, that keep root from the node by themselves, as gVisor and Kata do.
    Their Pods get no user namespace, which such a runtime may refuse."""
    firewall: bool = True
    """Whether templates and their builds get the firewall, wherever their namespace admits it."""
    default_max_templates: int = Field(default=5000, ge=0)
    """How many templates an owner may have. 0 forbids builds."""
    default_max_builds: int = Field(default=1000, ge=0)
    """How many of an owner's templates may have unfinished builds at once."""
    max_build_megabytes: int = Field(default=128, ge=1)
    """The size of an owner's TemplateBuild objects in all, at which further builds are refused."""
    agent_pull_secrets: str = ""
    """Secrets in each template's namespace, comma-separated, if the pod keeper's --agent-image is private.
    Owners' images are pulled with them too, so allow no private image that they open."""
    unstarted_build_seconds: float = Field(default=7200, gt=0)
    """How long a build may wait to be started, before it fails."""
    old_build_seconds: float = Field(default=86400, ge=0)
    """How long a finished build is kept if no tag stands for it and no sandbox uses it."""
    unused_pool_seconds: float = Field(default=60, ge=1)
    """How long a pool, a pull Secret or a Template without builds is kept once nothing refers to it."""
    build_seconds: float = Field(default=3600, gt=0)
    """How long a build may run, not counting the wait for its turn."""
    builds_at_once: int = Field(default=32, ge=1, le=1024)
    """How many different builds run at once. Further builds wait, and owners take turns."""
    builds_at_once_per_owner: int = Field(default=8, ge=1, le=1024)
    """How many of those one owner gets, and at most three quarters of them."""
    gateway_url: str | None = Field(default=None, pattern=r"^https?://\S+$")
    """The gateway's URL, for running steps. By default the claimer's --gateway-url."""

    @field_validator("default_allowed_images")
    @classmethod
    def _are_repositories(cls, text: str) -> str:
        for entry in text.split(","):
            if not re.fullmatch(REPOSITORIES_PATTERN, entry.strip()):
                raise ValueError(f"{entry!r} must have a registry and no tag, as docker.io/library/* does")
        return text

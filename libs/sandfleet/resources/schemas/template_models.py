"""The fields of Template and TemplateBuild, and of an owner's policy for them."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from sandfleet.messages import templates
from sandfleet.messages.base import Model
from sandfleet.messages.subjects import IDENTIFIER_PATTERN

MAX_COUNT = 2**31 - 1
# With a registry and without a tag, since any other could match nothing.
REPOSITORIES_PATTERN = r"^(\*\*|(localhost|\*|[A-Za-z0-9*-]+[.:][A-Za-z0-9*.:-]+)(/[a-z0-9*._-]+)+)$"


class TemplateSpec(Model):
    owner: str = Field(pattern=IDENTIFIER_PATTERN, max_length=63)
    """Whose template it is."""
    name: str = Field(pattern=templates.NAME_PATTERN, max_length=templates.MAX_NAME_CHARS)
    """The name by which its owner knows it."""


class TemplateStatus(Model):
    tags: dict[str, str] | None = None
    """The id of the ready build that each tag stands for."""
    builds: int | None = None
    """How many builds it has."""
    phase: str | None = None
    """The phase of its newest build."""
    pool: str | None = None
    """The pool of the tag `default`."""


class Step(Model):
    type: templates.StepType
    """What the step does."""
    args: list[str] = Field(max_length=templates.MAX_STEP_ARGUMENTS)
    """RUN: command, user. COPY: source, destination, owner, mode. ENV: name, value... Otherwise one."""
    force: bool = False
    """Run this step and those after it even if they are cached."""
    files_hash: str | None = Field(default=None, pattern=templates.FILES_HASH_PATTERN)
    """For COPY, the key of its upload."""


class Recipe(Model):
    from_image: str | None = Field(default=None, max_length=512)
    """The image to start from."""
    from_template: str | None = Field(default=None, max_length=2 * templates.MAX_NAME_CHARS + 1)
    """In place of an image: one of the owner's templates, as name[:tag], or a pool."""
    pull_secret: str | None = Field(default=None, max_length=253)
    """A Secret of this namespace with the credentials for `fromImage`."""
    steps: list[Step] | None = Field(default=None, max_length=templates.MAX_STEPS)
    """What to do to the image, in order."""
    start_command: str | None = Field(default=None, max_length=templates.MAX_COMMAND_CHARS)
    """Started in each sandbox before it is ready."""
    ready_command: str | None = Field(default=None, max_length=templates.MAX_COMMAND_CHARS)
    """Repeated until it succeeds, before a sandbox is ready."""
    force: bool = False
    """Use no cached step."""


class TemplateBuildSpec(Model):
    owner: str = Field(pattern=IDENTIFIER_PATTERN, max_length=63)
    """Whose build it is. That owner's policy applies."""
    template: str = Field(pattern=templates.NAME_PATTERN, max_length=templates.MAX_NAME_CHARS)
    """The template's name. Its Template is made if there is none."""
    tags: list[Annotated[str, Field(pattern=templates.TAG_PATTERN)]] = Field(
        default=[templates.DEFAULT_TAG], max_length=templates.MAX_TAGS
    )
    """A tag stands for the ready build that was last given it."""
    tagged_at: dict[str, datetime] | None = None
    """When each tag was given or removed. By default when the build was made."""
    cpu_count: int = Field(default=templates.DEFAULT_CPU_COUNT, ge=1, le=templates.MAX_CPU_COUNT)
    """The CPUs of each sandbox: 1, or an even number."""
    memory_mb: int = Field(
        default=templates.DEFAULT_MEMORY_MB,
        ge=templates.MIN_MEMORY_MB,
        le=templates.MAX_MEMORY_MB,
        alias="memoryMB",
    )
    """The memory of each sandbox: an even number of MiB."""
    recipe: Recipe | None = None
    """What to build. Setting it starts the build, and it cannot be changed."""


class Environment(Model):
    """What a template's sandboxes start from."""

    image: str
    """The image. In a result it has its digest, if the node reported one."""
    pull_secrets: list[str] | None = None
    """The Secrets with which the image is pulled."""
    provided: bool | None = None
    """The image is that of an administrator's pool, so `allowedImages` does not apply."""
    snapshot: str | None = None
    """The id of the snapshot with the files that the steps changed."""
    user: str | None = None
    """The user of commands that name none."""
    workdir: str | None = None
    """The folder of commands that name none."""
    env: dict[str, str] | None = None
    """Variables for every command."""
    start_command: str | None = None
    """Started in each sandbox before it is ready."""
    ready_command: str | None = None
    """Repeated until it succeeds, before a sandbox is ready."""


class TemplateBuildStatus(Model):
    phase: Literal["Waiting", "Building", "Ready", "Error"] = "Waiting"
    """Waiting for its recipe, then Building. The last two are final."""
    step: str | None = None
    """The step that runs, or that failed: `base`, `finalize`, or a number from 1."""
    message: str | None = None
    """Why it failed."""
    start_time: datetime | None = None
    """When it began Building."""
    completion_time: datetime | None = None
    """When it ended."""
    base: Environment | None = None
    """What the first step starts from, fixed when it begins Building."""
    build_pool: str | None = None
    """The SandboxSet in whose sandbox its steps run."""
    log: str | None = None
    """The id of its log. Identical builds that run at once share one."""
    result: Environment | None = None
    """What it built."""
    pool: str | None = None
    """The SandboxSet whose sandboxes start from the result."""


class TemplatePolicy(Model):
    """A field that is left out follows the template builder's flags."""

    allowed_images: list[Annotated[str, Field(pattern=REPOSITORIES_PATTERN, max_length=512)]] | None = Field(
        default=None, max_length=256
    )
    """Repositories to build from, such as ghcr.io/acme/**. * matches no /, and a last ** anything."""
    max_cpu_count: int | None = Field(default=None, ge=1, le=templates.MAX_CPU_COUNT)
    """The most CPUs that a build may ask for."""
    max_memory_mb: int | None = Field(
        default=None, ge=templates.MIN_MEMORY_MB, le=templates.MAX_MEMORY_MB, alias="maxMemoryMB"
    )
    """The most memory that a build may ask for, in MiB."""
    disk_mb: int | None = Field(default=None, ge=1024, le=MAX_COUNT, alias="diskMB")
    """How much each sandbox may write, in MiB."""
    runtime_class_name: str | None = Field(default=None, pattern=r"^[a-z0-9.-]*$", max_length=253)
    """The RuntimeClass of its builds and sandboxes. Empty for the cluster's default."""
    max_templates: int | None = Field(default=None, ge=0, le=MAX_COUNT)
    """How many templates the owner may have. 0 forbids builds."""
    max_bytes: int | None = Field(default=None, ge=0, le=2**53)
    """The total size of its built and cached steps. By default as the snapshot keeper is set."""
    max_builds: int | None = Field(default=None, ge=0, le=MAX_COUNT)
    """How many of its templates may have unfinished builds at once."""

"""The requests and replies of the verbs for templates and their builds."""

import re
from datetime import datetime
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import AfterValidator, Field, model_validator

from sandfleet.messages.base import Model
from sandfleet.messages.labels import quoted
from sandfleet.messages.replies import Reply
from sandfleet.messages.requests import Image, ObjectName, Request

DEFAULT_TAG = "default"
DEFAULT_CPU_COUNT = 2
DEFAULT_MEMORY_MB = 1024
MAX_CPU_COUNT = 32
MIN_MEMORY_MB = 128
MAX_MEMORY_MB = 1 << 20
MAX_NAME_CHARS = 128
MAX_TAGS = 32
MAX_STEPS = 256
MAX_STEP_ARGUMENTS = 2048
MAX_COMMAND_CHARS = 64 << 10
MAX_LOG_PAGE = 100

NAME_PATTERN = rf"^[a-z0-9_-]{{1,{MAX_NAME_CHARS}}}$"
TAG_PATTERN = rf"^[a-z0-9_.-]{{1,{MAX_NAME_CHARS}}}$"
BUILD_ID_PATTERN = r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"
FILES_HASH_PATTERN = r"^[0-9a-f]{64}$"

StepType = Literal["RUN", "COPY", "ENV", "WORKDIR", "USER"]
BuildState = Literal["waiting", "building", "ready", "error"]
LogLevel = Literal["debug", "info", "warn", "error"]

# The fewest and the most arguments of each type of step, and what they are.
_ARGUMENTS = {
    "RUN": (1, 2, "a command, and optionally a user"),
    "COPY": (2, 4, "a source and a destination, and optionally an owner and a mode"),
    "ENV": (2, MAX_STEP_ARGUMENTS, "pairs of a name and a value"),
    "WORKDIR": (1, 1, "a path"),
    "USER": (1, 2, "a name"),
}


def is_build_id(text: str) -> bool:
    return re.fullmatch(BUILD_ID_PATTERN, text) is not None


def _name(text: str) -> str:
    if not re.fullmatch(NAME_PATTERN, text):
        raise ValueError(f"the name {quoted(text)} must be 1-{MAX_NAME_CHARS} of a-z, 0-9, _ and -")
    return text


def _tag(text: str) -> str:
    if not re.fullmatch(TAG_PATTERN, text):
        raise ValueError(f"the tag {quoted(text)} must be 1-{MAX_NAME_CHARS} of a-z, 0-9, _, . and -")
    if is_build_id(text):
        raise ValueError(f"the tag {quoted(text)} must not be a UUID, which names a build")
    return text


def _build_id(text: str) -> str:
    if not is_build_id(text):
        raise ValueError(f"{quoted(text)} must be a UUID in lower case")
    return text


class Reference(NamedTuple):
    """`name`, `name:tag` or `name:buildID`. At most one of `tag` and `build` is set."""

    name: str
    tag: str | None = None
    build: str | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        """Raises `ValueError`, which says what is wrong."""
        name, colon, rest = text.partition(":")
        if is_build_id(rest):
            return cls(_name(name), build=rest)
        return cls(_name(name), _tag(rest) if colon else None)

    def __str__(self) -> str:
        return ":".join(part for part in self if part)


def _reference(text: str) -> str:
    Reference.parse(text)
    return text


def step_problem(type_: str, args: list[str], files_hash: str | None) -> str | None:
    """Returns what is wrong with a step's form."""
    fewest, most, wanted = _ARGUMENTS[type_]
    if not fewest <= len(args) <= most or not args[0] or (type_ == "ENV" and len(args) % 2):
        return f"{type_} takes {wanted}"
    if any("\0" in each for each in args):
        return f"an argument of {type_} holds a NUL character"
    return "COPY needs the filesHash of an upload" if type_ == "COPY" and not files_hash else None


def sizes_problem(cpu_count: int, memory_mb: int) -> str | None:
    if cpu_count != 1 and cpu_count % 2:
        return f"cpuCount must be 1 or even, not {cpu_count}"
    return f"memoryMB must be even, not {memory_mb}" if memory_mb % 2 else None


TemplateName = Annotated[str, AfterValidator(_name)]
Tag = Annotated[str, AfterValidator(_tag)]
BuildId = Annotated[str, AfterValidator(_build_id)]
TemplateReference = Annotated[str, AfterValidator(_reference)]
Command = Annotated[str, Field(max_length=MAX_COMMAND_CHARS, pattern=r"^[^\x00]*$")]


class CatalogRequest(Request):
    """The base of the requests about templates."""

    namespace: ObjectName = "default"
    """Where the template, its pool and its sandboxes are."""


class RegisterBuildRequest(CatalogRequest):
    """Makes a build that waits to be started, and its template if that is new."""

    id: BuildId
    """A UUID that the caller chooses. However often it is sent, it makes one build."""
    template: TemplateReference
    """`name` or `name:tag`."""
    tags: list[Tag] = Field(default_factory=list, max_length=MAX_TAGS)
    """More tags. With none here or in `template`, the tag is `default`."""
    cpu_count: int = Field(default=DEFAULT_CPU_COUNT, ge=1, le=MAX_CPU_COUNT)
    """1, or an even number."""
    memory_mb: int = Field(default=DEFAULT_MEMORY_MB, ge=MIN_MEMORY_MB, le=MAX_MEMORY_MB, alias="memoryMB")
    """An even number of MiB."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if build := Reference.parse(self.template).build:
            _tag(build)
        if len(self.all_tags) > MAX_TAGS:
            raise ValueError(f"a build has at most {MAX_TAGS} tags")
        if problem := sizes_problem(self.cpu_count, self.memory_mb):
            raise ValueError(problem)
        return self

    @property
    def all_tags(self) -> list[str]:
        named = Reference.parse(self.template).tag
        return list(dict.fromkeys([*([named] if named else []), *self.tags])) or [DEFAULT_TAG]


class BuildRequest(CatalogRequest):
    """Names one build."""

    build: BuildId
    template: TemplateName | None = None
    """If given, a build of another template is not found."""


class BuildStep(Request):
    type: StepType
    args: list[str] = Field(max_length=MAX_STEP_ARGUMENTS)
    """RUN: command, user. COPY: source, destination, owner, mode. ENV: name, value... Otherwise one."""
    force: bool = False
    """Run this step and those after it even if they are cached."""
    files_hash: str | None = Field(default=None, pattern=FILES_HASH_PATTERN)
    """For COPY, the key of its upload."""

    @model_validator(mode="after")
    def _has_its_arguments(self) -> Self:
        if problem := step_problem(self.type, self.args, self.files_hash):
            raise ValueError(problem)
        return self


class RegistryLogin(Request):
    """Credentials for the registry of `fromImage`."""

    type: Literal["registry", "gcp", "aws"] = "registry"
    """`aws` is refused."""
    username: str | None = Field(default=None, max_length=1024)
    password: str | None = Field(default=None, max_length=16 << 10, repr=False)
    service_account_json: str | None = Field(default=None, max_length=16 << 10, repr=False)
    """For `gcp`, a service account's key."""

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.type == "aws":
            raise ValueError(
                "credentials of the type aws are not supported, because ECR's passwords lapse after 12 hours:"
                " let the nodes pull from that registry, and have it added to your allowedImages"
            )
        given = {name for name in ("username", "password", "service_account_json") if getattr(self, name)}
        if self.type == "gcp" and given != {"service_account_json"}:
            raise ValueError("the type gcp takes serviceAccountJson alone")
        if self.type == "registry" and given != {"username", "password"}:
            raise ValueError("the type registry takes username and password")
        return self


class StartBuildRequest(BuildRequest):
    """Gives a waiting build its recipe. A repeat with the same recipe changes nothing."""

    from_image: Image | None = None
    from_template: TemplateReference | None = None
    """One of the owner's templates, or a pool such as `base`."""
    registry: RegistryLogin | None = None
    steps: list[BuildStep] = Field(default_factory=list, max_length=MAX_STEPS)
    start_command: Command | None = None
    """Started in each sandbox before it is ready."""
    ready_command: Command | None = None
    """Repeated until it succeeds, before a sandbox is ready."""
    force: bool = False
    """Use no cached step."""

    @model_validator(mode="after")
    def _has_one_base(self) -> Self:
        if bool(self.from_image) == bool(self.from_template):
            raise ValueError("give one of fromImage and fromTemplate")
        if self.registry and not self.from_image:
            raise ValueError("registry credentials go with fromImage")
        return self


class BuildStatusRequest(BuildRequest):
    """Asks for a build and one page of its log."""

    logs_offset: int = Field(default=0, ge=0, le=2**31 - 1)
    """How many entries to skip, of those that `level` lets through."""
    limit: int = Field(default=MAX_LOG_PAGE, ge=0, le=MAX_LOG_PAGE)
    level: LogLevel = "debug"
    """The lowest level to return."""


class PagedRequest(CatalogRequest):
    """The base of the requests for a list."""

    limit: int = Field(default=100, ge=1, le=500)
    page_token: Annotated[str, Field(max_length=256)] = ""
    """The `nextPageToken` of the page before."""


class TemplatesRequest(PagedRequest):
    """Asks for the owner's templates and the pools that it may claim from, by name."""


class TemplateRequest(CatalogRequest):
    """Asks for one template. With a tag or a build's id, that must be ready."""

    template: TemplateReference
    ready: bool = True
    """False also finds a template that has no ready build. It then comes with its newest."""


class NamedTemplateRequest(CatalogRequest):
    """Names a whole template."""

    template: TemplateName


class AdminTemplatesRequest(Request):
    page_token: Annotated[str, Field(max_length=1024)] = ""


class BuildsRequest(PagedRequest):
    """Asks for a template's builds, newest first."""

    template: TemplateName
    states: list[BuildState] | None = Field(default=None, max_length=4)
    tags: list[Tag] | None = Field(default=None, max_length=MAX_TAGS)
    """Only builds that have one of these."""


class AssignTagsRequest(CatalogRequest):
    """Gives tags to a ready build."""

    template: TemplateReference
    """The build, as `name`, `name:tag` or `name:buildID`."""
    tags: list[Tag] = Field(min_length=1, max_length=MAX_TAGS)


class RemoveTagsRequest(NamedTemplateRequest):
    tags: list[Tag] = Field(min_length=1, max_length=MAX_TAGS)
    """`default` cannot be removed."""


class LogEntry(Model):
    timestamp: datetime
    level: str
    """debug, info, warn or error."""
    message: str
    step: str | None = None
    """`base`, `finalize`, or a step's number from 1."""


class BuildInfo(Model):
    """A build as its owner sees it."""

    id: str
    template: str
    namespace: str
    state: str
    """waiting, building, ready or error."""
    tags: list[str]
    """Those that it was given. A later build may have taken some over."""
    cpu_count: int
    memory_mb: int = Field(alias="memoryMB")
    disk_mb: int = Field(alias="diskMB")
    """How much a sandbox may write."""
    step: str | None = None
    """The step that runs, or that failed: `base`, `finalize`, or a number from 1."""
    message: str | None = None
    """Why it failed."""
    image: str | None = None
    pool: str | None = None
    """Once it is ready, the pool of its sandboxes."""
    created_at: datetime
    updated_at: datetime
    finished_at: datetime | None = None


class TagInfo(Model):
    tag: str
    build: str
    """The build that was last given the tag, which may be unfinished or have failed."""
    ready_build: str | None = None
    """The build that a claim with this tag gets."""
    assigned_at: datetime


class TemplateInfo(Model):
    """A template as its owner sees it."""

    name: str
    """Also its id."""
    namespace: str
    is_pool: bool = False
    """It is an administrator's pool, and has one build that stands for it."""
    build: BuildInfo | None = None
    """The ready build that the request names, or else that of the tag `default`, or else the newest."""
    newer_build: BuildInfo | None = None
    """The newest build, if that is another. It may be under way, or have failed."""
    owner: str | None = None
    """Only for the administrator."""
    build_count: int
    created_at: datetime
    updated_at: datetime


class BuildReply(Reply):
    build: BuildInfo


class BuildStatusReply(BuildReply):
    logs: list[LogEntry] = Field(default_factory=list)
    """Once the build has ended, an empty page is the end of its log."""


class BuildsReply(Reply):
    builds: list[BuildInfo]
    next_page_token: str | None = None


class TemplateReply(Reply):
    template: TemplateInfo


class TemplatesReply(Reply):
    templates: list[TemplateInfo]
    next_page_token: str | None = None


class TagsReply(Reply):
    tags: list[TagInfo]
    """All of the template's tags."""


# On sandfleet.api.<verb>.<owner>, served by the template builder.
TEMPLATE_VERBS: dict[str, tuple[type[Request], type[Reply]]] = {
    "register-build": (RegisterBuildRequest, BuildReply),
    "start-build": (StartBuildRequest, BuildReply),
    "build-status": (BuildStatusRequest, BuildStatusReply),
    "cancel-build": (BuildRequest, BuildReply),
    "builds": (BuildsRequest, BuildsReply),
    "templates": (TemplatesRequest, TemplatesReply),
    "template": (TemplateRequest, TemplateReply),
    "delete-template": (NamedTemplateRequest, TemplateReply),
    "tags": (NamedTemplateRequest, TagsReply),
    "assign-tags": (AssignTagsRequest, BuildReply),
    "remove-tags": (RemoveTagsRequest, TagsReply),
}
ADMIN_TEMPLATE_VERBS: dict[str, tuple[type[Request], type[Reply]]] = {
    "admin.templates": (AdminTemplatesRequest, TemplatesReply),
}

"""Request bodies. These alone reject unknown fields, and every rejection names its field."""

import codecs
import difflib
import functools
import hashlib
import re
from itertools import permutations
from typing import Annotated, Any, ClassVar, Literal, Self

import orjson
from pydantic import (
    AfterValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from sandfleet.messages.base import Model
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import Selector, check_key, check_value, is_reserved, is_subdomain, quoted
from sandfleet.messages.network import NetworkRules
from sandfleet.messages.ports import HostMask, HttpsPorts
from sandfleet.messages.subjects import IDENTIFIER_PATTERN, IDENTIFIER_RULE, is_identifier

MAX_REQUEST_BYTES = 256 << 10
MAX_LABELS = 256
MAX_MOUNTS = 16
MAX_CLUSTERS = 256
MAX_VARIABLES = 1024
MAX_LISTED_IDS = 1000
# Linux starts no process with a longer NAME=value.
MAX_VARIABLE_BYTES = (128 << 10) - 1
MAX_PROBLEMS_SHOWN = 5
MAX_WAIT_SECONDS = 6 * 3600
MAX_LIFETIME_SECONDS = 30 * 86400
DEFAULT_LIFETIME_SECONDS = 3600
PAUSED_RETENTION_SECONDS = 30 * 86400
# It stands for "for ever".
MAX_RETENTION_SECONDS = 200 * 365 * 86400
_IMAGE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.+-]*(?:[:/@][A-Za-z0-9_][A-Za-z0-9_.+-]*)*")
_SNAPSHOT_ID = re.compile(r"snap-[a-z2-7]{20}")
_SNAPSHOT_REFERENCE = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,127}")


def is_snapshot_id(text: str) -> bool:
    return _SNAPSHOT_ID.fullmatch(text) is not None


def is_snapshot_reference(text: str) -> bool:
    """Whether this may be the id or the name of a snapshot."""
    return _SNAPSHOT_REFERENCE.fullmatch(text) is not None


def _snapshot_reference(text: str) -> str:
    if not is_snapshot_reference(text):
        raise ValueError(
            f"{quoted(text)} must be 1-128 of A-Z, a-z, 0-9 and _.:-, and begin with a letter or digit"
        )
    return text


def _identifier(text: str) -> str:
    if not is_identifier(text):
        raise ValueError(f"{quoted(text)} must be {IDENTIFIER_RULE}")
    return text


def _object_name(text: str) -> str:
    if not is_subdomain(text):
        raise ValueError(f"{quoted(text)} is not a Kubernetes name (lower-case letters, digits, - and .)")
    return text


def _image(text: str) -> str:
    if not _IMAGE.fullmatch(text):
        raise ValueError(f"{quoted(text)} is not an image reference such as python:3.12-slim")
    return text


def _path(text: str) -> str:
    if ".." in text.split("/") or not text.isprintable():
        raise ValueError(f"{quoted(text)} must hold neither .. nor control characters")
    return text


def _selector(text: str) -> str:
    Selector.parse(text)
    return text


Identifier = Annotated[
    str, AfterValidator(_identifier), Field(json_schema_extra={"pattern": IDENTIFIER_PATTERN})
]
ObjectName = Annotated[str, AfterValidator(_object_name)]
SnapshotReference = Annotated[str, AfterValidator(_snapshot_reference)]
Image = Annotated[str, Field(max_length=512), AfterValidator(_image)]
PathText = Annotated[str, Field(max_length=1024), AfterValidator(_path)]
Lifetime = Annotated[float, Field(gt=0, le=MAX_LIFETIME_SECONDS)]
Retention = Annotated[float, Field(gt=0, le=MAX_RETENTION_SECONDS)]
PauseModeName = Literal["memory", "files", "volumes"]
SelectorText = Annotated[str, Field(max_length=4096), AfterValidator(_selector)]


class Request(Model):
    """The base of every request."""

    model_config = ConfigDict(extra="forbid", strict=True)
    max_bytes: ClassVar[int] = MAX_REQUEST_BYTES

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Raises `SandfleetError` with code `invalid`."""
        return cls.check(read_object(body, cls.max_bytes))

    @classmethod
    def check(cls, fields: dict[str, Any]) -> Self:
        """Validate camelCase fields. A null means the same as leaving the field out."""
        known = cls._wire_names()
        given = {name: value for name, value in fields.items() if value is not None or name not in known}
        try:
            return cls.model_validate(given, by_name=False)
        except ValidationError as error:
            problems = [_explain(problem, known) for problem in error.errors()[:MAX_PROBLEMS_SHOWN]]
            raise SandfleetError(Code.INVALID, "; ".join(problems)) from None

    @classmethod
    @functools.cache
    def _wire_names(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]


class VolumeMount(Request):
    pv_name: ObjectName
    """A CSI PersistentVolume that is among the pool's allowedVolumes."""
    mount_path: PathText
    """Where it appears in the sandbox: an absolute path, or one from ~/."""
    read_only: bool = False

    @field_validator("mount_path")
    @classmethod
    def _is_below_the_root(cls, path: str) -> str:
        root, *rest = path.split("/")
        parts = [part for part in rest if part not in ("", ".")]
        if root not in ("", "~") or not parts:
            raise ValueError(f"{quoted(path)} must be a path below / or ~/")
        return "/".join([root, *parts])


class ClaimRequest(Request):
    """Asks for one sandbox from a pool."""

    id: Identifier
    """Chosen by the caller. However often it is sent, it gets one sandbox."""
    snapshot: SnapshotReference | None = None
    """The id or name of a snapshot whose files the sandbox gets. Its pool and namespace are the defaults."""
    template: Annotated[str, Field(min_length=1, max_length=256)] | None = None
    """A built template of the owner's, as name, name:tag or name:buildID, in place of a pool."""
    pool: str = Field(default="", validate_default=True)
    """The name of a SandboxSet. Required without a template or a snapshot."""
    namespace: Annotated[ObjectName, Field(max_length=63)] = "default"
    timeout_seconds: float = Field(default=60, ge=0, le=MAX_WAIT_SECONDS)
    """How long to wait for a sandbox, counted from submission."""
    lifetime_seconds: Lifetime = DEFAULT_LIFETIME_SECONDS
    """The sandbox is deleted this long after it was handed out."""
    pause_on_expiry: bool = False
    """Pause it at the end of its lifetime, in place of deleting it."""
    pause_mode: PauseModeName | None = None
    """What its pauses keep, unless one names a mode itself. By default the most that it can keep."""
    paused_retention_seconds: Retention | None = None
    """How long it is kept after each pause. By default 30 days."""
    accept_data_loss: bool = False
    """Allow pauseOnExpiry where a pause keeps only volumes, and the pool has none."""
    auto_resume: bool = False
    """Resume it when a request for it reaches the gateway, which holds that request meanwhile."""
    pause_when_idle_seconds: float = Field(default=0, ge=0, le=MAX_LIFETIME_SECONDS)
    """Pause it after this long without a request or a running command. It needs the agent. 0 is never."""
    wait: bool = True
    """With false, an empty pool fails the claim at once."""
    create_on_no_stock: bool = False
    """Start a new sandbox from the pool's template if the pool is empty."""
    speculate: bool = False
    """If the pool is empty, take a sandbox that is still starting, and wait for it."""
    image: Image | None = None
    """Change the first container to this image, which the pool must allow."""
    wait_ready_timeout_seconds: float | None = Field(default=None, gt=0, le=MAX_WAIT_SECONDS)
    """How long each sandbox may take to get ready. By default half of timeoutSeconds, and at least 30."""
    reserve_failed_sandbox: bool = False
    """Keep a sandbox that does not get ready, and try no other."""
    batch: Identifier | None = None
    """Claims that share this name can be listed and released together."""
    labels: dict[str, str] = Field(default_factory=dict, max_length=MAX_LABELS)
    annotations: dict[str, str] = Field(default_factory=dict, max_length=MAX_LABELS)
    env_vars: dict[str, str] = Field(default_factory=dict, max_length=MAX_VARIABLES, repr=False)
    """For every command that the sandbox's agent runs."""
    dynamic_volumes_mount: list[VolumeMount] = Field(default_factory=list, max_length=MAX_MOUNTS)
    """Mounted by the sandbox's agent before the claim returns."""
    skip_init_runtime: bool = False
    """Leave the agent uninitialised, so that it never runs a command."""
    required_features: list[Literal["agent", "diskOnlyPause", "firewall"]] = Field(
        default_factory=list, max_length=8
    )
    """A pool that lacks one refuses the claim. diskOnlyPause means the agent."""
    previews: Literal["public", "private"] | None = None
    """Opens its ports, except the agent's, to its previewToken; public opens them to anybody."""
    expose_localhost_ports: bool | None = None
    """Whether the gateway reaches servers that listen only on loopback. By default true, with the agent."""
    mask_request_host: HostMask | None = None
    """The Host that its servers are sent. ${PORT} stands for the port."""
    https_ports: HttpsPorts | None = None
    """Its ports that speak TLS. Their certificates are not checked."""
    network: NetworkRules | None = None
    """What it may reach. These replace its snapshot's rules and its pool's defaults, so {} opens it."""

    clusters: Annotated[list[ObjectName], Field(min_length=1, max_length=MAX_CLUSTERS)] | None = None
    """Claim only in these clusters. The hub is named hub."""
    cluster_selector: SelectorText | None = None
    """Only clusters whose PediaCluster has these labels, as for kubectl. The hub has none."""

    @field_validator("pool")
    @classmethod
    def _is_given_or_implied(cls, pool: str, info: ValidationInfo) -> str:
        if not pool and all(info.data.get(other, "not valid") is None for other in ("snapshot", "template")):
            raise ValueError("required")
        return pool and _object_name(pool)

    @field_validator("env_vars")
    @classmethod
    def _are_variables(cls, variables: dict[str, str]) -> dict[str, str]:
        for name, value in variables.items():  # No message may show a value, and NAME=value holds one.
            shown = quoted(name.partition("=")[0])
            if not name or "=" in name or "\0" in name:
                raise ValueError(f"the name {shown} must not be empty, nor hold = or NUL")
            if "\0" in value:
                raise ValueError(f"the value of {shown} must not hold NUL")
            if len(f"{name}={value}".encode(errors="replace")) > MAX_VARIABLE_BYTES:
                raise ValueError(f"{shown} must be under 128 KiB")
        return variables

    @field_validator("dynamic_volumes_mount")
    @classmethod
    def _paths_are_apart(cls, mounts: list[VolumeMount]) -> list[VolumeMount]:
        """A path inside another would put its link into that volume, which others may share."""
        for outer, inner in permutations((mount.mount_path for mount in mounts), 2):
            if inner == outer:
                raise ValueError("two volumes have the same mountPath")
            if inner.startswith(f"{outer}/"):
                raise ValueError(f"the mountPath {quoted(inner)} is inside {quoted(outer)}")
        return mounts

    @model_validator(mode="after")
    def _has_one_origin(self) -> Self:
        if self.template and (self.pool or self.snapshot):
            raise ValueError("template rules out pool and snapshot, since it decides both")
        return self

    @model_validator(mode="after")
    def _skips_nothing_that_it_needs(self) -> Self:
        if self.skip_init_runtime and (self.env_vars or self.dynamic_volumes_mount):
            raise ValueError(
                "skipInitRuntime rules out envVars and dynamicVolumesMount, which need the agent"
            )
        if self.snapshot and (self.skip_init_runtime or self.reserve_failed_sandbox):
            raise ValueError(
                "snapshot rules out skipInitRuntime and reserveFailedSandbox: "
                "only a sandbox that is restored whole is handed out"
            )
        return self

    @field_validator("labels", "annotations")
    @classmethod
    def _keys_are_free_to_use(cls, entries: dict[str, str]) -> dict[str, str]:
        for key in entries:
            check_key(key)
            if is_reserved(key):
                raise ValueError(f"key {quoted(key)} has a prefix that is reserved for Sandfleet")
        return entries

    @field_validator("labels")
    @classmethod
    def _values_are_label_values(cls, labels: dict[str, str]) -> dict[str, str]:
        for key, value in labels.items():
            check_value(key, value)
        return labels

    @property
    def may_spend_sandboxes(self) -> bool:
        """Whether it asks for something that only a locked sandbox can show to be impossible."""
        return bool(self.image or self.dynamic_volumes_mount or self.snapshot)

    def digest(self) -> str:
        """Equal for bodies that mean the same. Defaults are left out, so a new field changes no digest."""
        meaning = orjson.dumps(self.model_dump(exclude_defaults=True), option=orjson.OPT_SORT_KEYS)
        return hashlib.sha256(meaning).hexdigest()[:24]


class GetRequest(Request):
    """Names one sandbox, by its own id or by its claim's."""

    targets: ClassVar[tuple[str, ...]] = ("sandbox", "claim")

    sandbox: Identifier | None = None
    claim: Identifier | None = None

    @model_validator(mode="after")
    def _names_one_target(self) -> Self:
        if sum(getattr(self, field) is not None for field in self.targets) != 1:
            raise ValueError(f"give exactly one of: {', '.join(self.targets)}")
        return self


class ReleaseRequest(GetRequest):
    targets = ("sandbox", "claim", "selector", "batch")

    selector: SelectorText | None = None
    """Releases the owner's sandboxes whose labels match."""
    batch: Identifier | None = None
    """Releases the batch's sandboxes, and cancels the claims that were submitted for it so far."""

    @field_validator("selector")
    @classmethod
    def _is_not_blank(cls, selector: str | None) -> str | None:
        if selector is not None and not selector.strip():
            raise ValueError("must not be empty, which would release everything")
        return selector


class ExtendRequest(GetRequest):
    lifetime_seconds: Lifetime
    """From now. For a sandbox that pauses on expiry, until the pause."""
    shorten: bool = False
    """Also move an end that was later than that."""


class WaitingRequest(GetRequest):
    """The base of the requests whose reply waits until the sandbox has changed."""

    timeout_seconds: float = Field(default=60, ge=0, le=600)
    """How long to wait for the change, which goes on regardless. With 0, the reply comes at once."""


class RetainRequest(GetRequest):
    paused_retention_seconds: Retention
    """How long it is kept after each pause, and after the present one if it is paused."""


class PauseRequest(WaitingRequest):
    mode: PauseModeName | None = None
    """What to keep. By default the sandbox's pauseMode. With afterSeconds, it becomes that pauseMode."""
    after_seconds: Lifetime | None = None
    """Pause the sandbox after this long, instead of now."""
    keep_seconds: Lifetime | None = None
    """Keep it for this long after the pause, resumed or not. An end that is later stays."""
    accept_data_loss: bool = False
    """Pause it although the mode is volumes and it has none, so that it keeps no file."""


class ResumeRequest(WaitingRequest):
    lifetime_seconds: Lifetime | None = None
    """Also extend the sandbox, to this long from now."""
    shorten: bool = False
    """If it was paused, lifetimeSeconds also moves an end that was later than that."""
    accept_data_loss: bool = False
    """Resume it with an empty volume in place of a deleted one, and without saved files that are damaged."""
    drop_memory: bool = False
    """Start a frozen sandbox afresh from its saved files, without its processes."""
    roll_back: bool = True
    """With false, refuse to resume one that lost its Pod while it ran, and so its changes since savedAt."""


class UpdateRequest(WaitingRequest):
    image: Image
    """The first container's new image, which the pool must allow."""


class ExplainRequest(Request):
    claim: Identifier


class ListRequest(Request):
    selector: SelectorText = ""
    batch: Identifier | None = None
    ids: Annotated[list[Identifier], Field(max_length=MAX_LISTED_IDS)] | None = None
    """Only the sandboxes with these ids. An unknown id is no error."""
    limit: int = Field(default=100, ge=1, le=1000)
    page_token: Annotated[str, Field(max_length=63)] = ""
    """The `nextPageToken` of the page before."""


class AdminGetRequest(Request):
    sandbox: Identifier


class AdminListRequest(ListRequest):
    owner: Identifier | None = None
    """Leave out for all owners."""


class AdminReleaseRequest(ReleaseRequest):
    owner: Identifier | None = None
    """Needed for every target but a sandbox."""

    @model_validator(mode="after")
    def _says_whose(self) -> Self:
        if self.owner is None and self.sandbox is None:
            raise ValueError("give the owner too, or a sandbox")
        return self


class PoolsRequest(Request):
    namespace: ObjectName | None = None
    """Leave out for all namespaces."""
    page_token: Annotated[str, Field(max_length=1024)] = ""


class HistoryRequest(Request):
    """Asks for one page of the owner's events."""

    since_seconds: float = Field(default=0, ge=0, le=10**10)
    """How far back the first page starts."""
    page_token: Annotated[str, Field(pattern=r"^([0-9a-f]{8}-[0-9]{1,18})?$")] = ""
    """The `nextPageToken` of the page before."""


def check_owner(owner: str) -> None:
    if not is_identifier(owner):
        raise SandfleetError(Code.INVALID, f"owner: {quoted(owner)} must be {IDENTIFIER_RULE}")


def check_size(body: bytes, max_bytes: int = MAX_REQUEST_BYTES) -> None:
    if len(body) > max_bytes:
        raise SandfleetError(
            Code.INVALID, f"body: {len(body)} bytes is over the limit of {max_bytes >> 10} KiB"
        )


def read_object(body: bytes, max_bytes: int) -> dict[str, Any]:
    check_size(body, max_bytes)
    try:
        # Windows tools save a byte-order mark; an empty body is how `nats request` says {}.
        fields = orjson.loads(body.removeprefix(codecs.BOM_UTF8).strip() or b"{}")
    except orjson.JSONDecodeError as error:
        raise SandfleetError(Code.INVALID, f"body: not JSON in UTF-8: {error}") from None
    if not isinstance(fields, dict):
        raise SandfleetError(Code.INVALID, "body: must be a JSON object")
    return fields


def claim_id_in(body: bytes) -> str | None:
    """The id of a claim that may be invalid otherwise, so that its sender can still be told."""
    try:
        claim_id = orjson.loads(body.removeprefix(codecs.BOM_UTF8))["id"]
    except (ValueError, KeyError, TypeError):
        return None
    return claim_id if is_identifier(claim_id) else None


def _explain(problem: ErrorDetails, known: list[str]) -> str:
    path = ".".join(map(str, problem["loc"])) or "body"
    field = path if path.isprintable() and len(path) <= 80 else quoted(path)
    if problem["type"] == "extra_forbidden" and len(problem["loc"]) > 1:
        return f"{field}: unknown field"
    if problem["type"] == "extra_forbidden":
        by_lower_case = {name.lower(): name for name in known}
        near = difflib.get_close_matches(path[:80].lower(), by_lower_case, n=1)
        hint = f"did you mean {by_lower_case[near[0]]}?" if near else f"the fields are {', '.join(known)}"
        return f"{field}: unknown field, {hint}"
    if problem["type"] == "missing":
        return f"{field}: required"
    return f"{field}: {problem['msg'].removeprefix('Value error, ').replace('Input should', 'must')}"

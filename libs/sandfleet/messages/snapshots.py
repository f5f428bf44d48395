"""The requests and replies of the verbs snapshot, snapshots, delete-snapshot and fork."""

from datetime import datetime
from enum import StrEnum
from typing import Annotated, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from sandfleet.messages.base import Model
from sandfleet.messages.network import NetworkRules
from sandfleet.messages.replies import ClaimResult, Kept, Reply
from sandfleet.messages.requests import (
    MAX_CLUSTERS,
    GetRequest,
    Identifier,
    Lifetime,
    ObjectName,
    Request,
    SnapshotReference,
    is_snapshot_id,
)

MAX_FORK_COUNT = 100
# Leaves room in a claim's id for "-99".
MAX_FORK_ID_CHARS = 60
MAX_REPLY_WAIT_SECONDS = 600
MAX_RETENTION_SECONDS = 3650 * 86400
NO_MEMORY = "a snapshot or fork keeps files, but neither memory nor processes"


def _not_an_id(name: str) -> str:
    if is_snapshot_id(name):
        raise ValueError("must not have the form of a snapshot's id")
    return name


class SavingRequest(GetRequest):
    """The base of the requests that save a sandbox's files."""

    memory: bool = False
    """Whether to keep memory and processes too. True is refused."""
    wait_seconds: float = Field(default=MAX_REPLY_WAIT_SECONDS, ge=0, le=MAX_REPLY_WAIT_SECONDS)
    """Reply with the progress after this long. The work goes on, and a repeat of the request waits again."""

    @field_validator("memory")
    @classmethod
    def _asks_for_no_memory(cls, memory: bool) -> bool:
        if memory:
            raise ValueError(NO_MEMORY)
        return memory


class SnapshotRequest(SavingRequest):
    """Saves the files of a running sandbox."""

    id: Identifier
    """Chosen by the caller. However often it is sent, it makes one snapshot."""
    name: Annotated[SnapshotReference, AfterValidator(_not_an_id)] | None = None
    """A name that another snapshot has moves to this one, once this one is complete."""
    retention_seconds: float | None = Field(default=None, ge=1, le=MAX_RETENTION_SECONDS)
    """How long it is kept. By default as the snapshot keeper is set, which is 30 days."""
    keep_forever: bool = False
    """Keep it until it is deleted."""

    @model_validator(mode="after")
    def _has_one_retention(self) -> Self:
        if self.keep_forever and self.retention_seconds:
            raise ValueError("give retentionSeconds or keepForever, not both")
        return self


class ForkRequest(SavingRequest):
    """Copies the files of a running sandbox into new sandboxes of its pool."""

    id: Annotated[Identifier, Field(max_length=MAX_FORK_ID_CHARS)]
    """Chosen by the caller. The children's claims are <id>-0 and up."""
    batch: Identifier | None = None
    """The children's batch. By default it is named after the id."""
    count: int = Field(default=1, ge=1, le=MAX_FORK_COUNT)
    timeout_seconds: float = Field(default=60, ge=0, le=3600)
    """How long each child may take once the files are saved, its wait for stock included."""
    lifetime_seconds: Lifetime | None = None
    """How long each child lives. By default as for any claim on the pool."""
    create_on_no_stock: bool | None = None
    """Start new sandboxes if the pool has too few."""
    clusters: Annotated[list[ObjectName], Field(min_length=1, max_length=MAX_CLUSTERS)] | None = None
    """Place the children only in these clusters. The hub is named hub."""
    network: NetworkRules | None = None
    """What the children may reach. By default what the source may."""


class SnapshotsRequest(Request):
    """Asks for one page of the owner's snapshots, newest first."""

    namespace: ObjectName | None = None
    """Leave out for all namespaces."""
    sandbox: Identifier | None = None
    """Only those that were taken of this sandbox."""
    limit: int = Field(default=100, ge=1, le=500)
    page_token: Annotated[str, Field(max_length=63)] = ""
    """The `nextPageToken` of the page before."""


class DeleteSnapshotRequest(Request):
    snapshot: SnapshotReference
    """Its id or its name."""
    namespace: ObjectName | None = None
    """Needed only for a name that is in use in several namespaces."""


class SnapshotState(StrEnum):
    """Whether a snapshot can be restored."""

    SAVING = "saving"
    READY = "ready"
    DAMAGED = "damaged"


class SnapshotInfo(Model):
    """A snapshot as its owner sees it."""

    id: str
    name: str | None = None
    state: str
    """saving, ready, or damaged if its last restore found that. Later releases may add states."""
    namespace: str
    pool: str | None = None
    sandbox: str | None = None
    """The id of its source, which may have ended since."""
    image: str | None = None
    """The image to which its changes apply."""
    size_bytes: int = 0
    """Compressed. While it is saving, the bytes so far."""
    created_at: datetime
    expires_at: datetime | None = None
    """When it is deleted. Missing while it is saving, and if it is kept for ever."""
    kept: Kept = Field(default_factory=Kept)


class SnapshotReply(Reply):
    """The reply to snapshot and delete-snapshot."""

    snapshot: SnapshotInfo


class SnapshotsReply(Reply):
    snapshots: list[SnapshotInfo]
    next_page_token: str | None = None


class ForkReply(Reply):
    id: str
    done: bool
    """False if waitSeconds ran out first: send the request again."""
    saved_bytes: int = 0
    """The progress, while it is not done."""
    children: list[ClaimResult] = Field(default_factory=list)
    """Once it is done, exactly `count` results, each with a sandbox or an error."""
    kept: Kept = Field(default_factory=Kept)


def page_token_of(snapshot: SnapshotInfo) -> str:
    """Sorts by age, so that pages neither skip nor repeat while snapshots come and go."""
    return f"{round(snapshot.created_at.timestamp() * 1000):015}-{snapshot.id}"

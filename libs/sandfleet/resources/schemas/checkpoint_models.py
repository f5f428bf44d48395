"""The fields of Checkpoint, which are OpenKruise's with some of ours."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import Field

from sandfleet.messages.base import Model

NEVER = "never"
TTL_PATTERN = rf"^({NEVER}|([0-9]{{1,9}}[smhd]){{1,4}})$"
MAX_SNAPSHOT_NAME_CHARS = 253


class CheckpointSpec(Model):
    sandbox_name: str | None = Field(default=None, min_length=1, max_length=253)
    """The source: a claimed Sandbox of this namespace, in any cluster of the fleet."""
    pod_name: str | None = Field(default=None, min_length=1, max_length=253)
    """The source, by the name of its Pod."""
    sandbox_id: str | None = Field(default=None, min_length=1, max_length=63)
    """The source, by its id. Needed where sandboxes in two clusters have one name."""
    keep_running: bool | None = None
    """Whether the source goes on. Only true is accepted."""
    persistent_contents: list[Annotated[str, Field(max_length=32)]] | None = Field(default=None, max_length=3)
    """What to save. Only `filesystem` is accepted."""
    ttl_after_finished: str | None = Field(default=None, pattern=TTL_PATTERN, max_length=40)
    """How long it is kept once it is complete, such as 30m, 30d or never. The one field that may change."""
    snapshot_name: str | None = Field(default=None, pattern=r"^[!-~]+$", max_length=MAX_SNAPSHOT_NAME_CHARS)
    """A name by which its owner can claim from it."""
    private: bool | None = None
    """Set by a fork or a pause. Such a snapshot is not listed, and is deleted as soon as nothing holds it."""
    pause_of: str | None = Field(default=None, pattern=r"^[^/]+/[^/]+/[^/]+$", max_length=400)
    """Set by a pause: the cluster/namespace/name of a Sandbox. It is kept while that Sandbox refers to it."""
    layer: str | None = Field(default=None, pattern=r"^[0-9a-f]{64}$")
    """Set by a template's build: the hash of its steps so far. It is private, and kept as a cache."""


class CheckpointStatus(Model):
    observed_generation: int | None = None
    """The `metadata.generation` that this status describes."""
    phase: Literal["Pending", "Creating", "Succeeded", "Failed", "Terminating"] = "Pending"
    """Succeeded once the snapshot is complete and durable."""
    reason: str | None = None
    """Why it failed, as an error code."""
    message: str | None = None
    """The details, for people."""
    checkpoint_id: str | None = None
    """The snapshot's id, which a claim names."""
    owner: str | None = None
    """The owner of its source, and so of the snapshot."""
    sandbox_id: str | None = None
    """The id of its source."""
    cluster: str | None = None
    """The cluster in which its source ran."""
    pool: str | None = None
    """The pool of its source."""
    image: str | None = None
    """The image to which the snapshot's changes apply."""
    image_id: str | None = Field(default=None, alias="imageID")
    """That image with its digest, as the source's node reported it."""
    network: str | None = None
    """The network rules of its source, in JSON. A claim that gives none gets these."""
    attempt: str | None = None
    """Tells this save's object in the store from that of a save which was interrupted."""
    size_bytes: int | None = None
    """The size in the store. While it is Creating, the bytes so far."""
    digest: str | None = None
    """The SHA-256 of the stored object."""
    has_processes: bool | None = None
    """It holds the processes too. Only the saved state of a pause in a pool with CRIU does."""
    why_no_processes: str | None = None
    """Why CRIU could not save them."""
    layer_note: str | None = None
    """The template builder's record of a layer, without which no build uses it."""
    completion_time: datetime | None = None
    """When it succeeded or failed."""
    expires_at: datetime | None = None
    """When it will be deleted. Missing if it is kept for ever."""

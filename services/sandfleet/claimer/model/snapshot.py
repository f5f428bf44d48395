"""A Checkpoint with what claimers note on it, and the decisions about snapshots."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime

from sandfleet.kube import Json
from sandfleet.messages.base import moment, parse_time
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.snapshots import SnapshotInfo, SnapshotState
from sandfleet.resources.names import BUILT_FROM_ANNOTATION
from sandfleet.resources.sandboxes.checkpoint import Checkpoint, Phase, digest_of

# Kubernetes' own times are in whole seconds, in which a name may move twice.
ASKED_AT_ANNOTATION = "sandfleet.io/asked-at"
# A later snapshot has taken its name, which must not come back when that one goes.
NAME_MOVED_ANNOTATION = "sandfleet.io/name-moved"
# After that, one claim may try again, since the store may have been repaired.
DAMAGE_REMEMBERED_SECONDS = 600


@dataclass(slots=True, kw_only=True)
class CachedSnapshot(Checkpoint):
    """A Checkpoint as the claimer's cache keeps it."""

    asked_at: float
    has_lost_name: bool
    built_from: str | None = None
    """The template and the build that its source was of."""

    @property
    def holder(self) -> str | None:
        """The verified owner, or until there is one, who says that it asked."""
        return self.owner or self.asked_by

    @property
    def is_listed(self) -> bool:
        is_usable = self.phase in (Phase.CREATING, Phase.SUCCEEDED)
        return is_usable and self.owner is not None and not (self.private or self.deleting)

    @property
    def is_queued(self) -> bool:
        """Not listed yet, but whoever asked for it has its id, and may cancel it."""
        return self.phase is Phase.PENDING and not (self.private or self.deleting)

    @property
    def order(self) -> tuple[float, str]:
        return self.asked_at, self.id


def read_snapshot(cluster: str, obj: Json) -> CachedSnapshot:
    checkpoint, notes = Checkpoint.read(cluster, obj), obj["metadata"].get("annotations", {})
    return CachedSnapshot(
        **asdict(checkpoint),
        asked_at=parse_time(notes.get(ASKED_AT_ANNOTATION)) or checkpoint.created_at,
        has_lost_name=NAME_MOVED_ANNOTATION in notes,
        built_from=notes.get(BUILT_FROM_ANNOTATION),
    )


def object_name(verb: str, owner: str, request_id: str) -> str:
    """The same for each repeat of a request, so that Kubernetes lets only one of them create it."""
    return f"{verb}-{hashlib.sha256(f'{owner}/{request_id}'.encode()).hexdigest()[:32]}"


def with_name(snapshots: Iterable[CachedSnapshot], namespace: str, name: str) -> list[CachedSnapshot]:
    """Those of one owner that are complete and have not given up the name. The last one has it."""
    complete = (each for each in snapshots if each.is_listed and each.phase is Phase.SUCCEEDED)
    named = (s for s in complete if (s.key.namespace, s.name) == (namespace, name) and not s.has_lost_name)
    return sorted(named, key=lambda each: each.order)


def describe(snapshot: CachedSnapshot, owned: Iterable[CachedSnapshot]) -> SnapshotInfo:
    """`owned` are all of its owner's."""
    is_complete, name = snapshot.phase is Phase.SUCCEEDED, snapshot.name
    named = with_name(owned, snapshot.key.namespace, name) if name else []
    state = SnapshotState.DAMAGED if snapshot.damaged_at else SnapshotState.READY
    return SnapshotInfo(
        id=snapshot.id,
        name=name if named and named[-1].id == snapshot.id else None,
        state=state if is_complete else SnapshotState.SAVING,
        namespace=snapshot.key.namespace,
        pool=snapshot.pool,
        sandbox=snapshot.source_id,
        image=snapshot.image,
        size_bytes=snapshot.size_bytes,
        created_at=datetime.fromtimestamp(snapshot.asked_at, UTC),
        expires_at=moment(snapshot.expires_at),
    )


def failure_of(snapshot: CachedSnapshot) -> SandfleetError:
    return SandfleetError(snapshot.reason or Code.UNAVAILABLE, snapshot.message or "the save failed")


def check_restorable(snapshot: CachedSnapshot, now: float) -> None:
    if not snapshot.is_finished:
        raise SandfleetError(Code.WRONG_STATE, f"snapshot {snapshot.id} is still being saved", retryable=True)
    if snapshot.damaged_at and now < snapshot.damaged_at + DAMAGE_REMEMBERED_SECONDS:
        raise SandfleetError(
            Code.DATA_LOSS,
            f"snapshot {snapshot.id} is damaged or missing in the store, as a restore found "
            f"in the last {DAMAGE_REMEMBERED_SECONDS // 60} minutes",
        )


def exact_image(snapshot: CachedSnapshot) -> str | None:
    """A reference that gives the snapshot's very image. None if no registry's digest is known for it."""
    if not snapshot.image or "@" not in (snapshot.image_id or ""):
        return None
    return f"{snapshot.image.partition('@')[0]}@{digest_of(snapshot.image_id)}"

"""How another service holds a snapshot, and has the snapshot keeper restore it."""

import asyncio
import time

from sandfleet import tracing
from sandfleet.bus import Bus, BusError
from sandfleet.kube import Conflict, Kube, NotFound, Rejected
from sandfleet.messages.base import Model, format_time
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import Reply
from sandfleet.messages.subjects import INTERNAL
from sandfleet.resources.names import CHECKPOINTS
from sandfleet.resources.sandboxes.checkpoint import DAMAGED_AT_ANNOTATION, Checkpoint, Phase, hold_annotation
from sandfleet.resources.sandboxes.sandbox import Sandbox

RESTORE = f"{INTERNAL}.snapshots.restore"
PING = f"{INTERNAL}.snapshots.ping"
PUBLISHES = (RESTORE, PING)
# The request is a snapshot's id. The answer is empty, or else says what the store lacks of it.
LOOK_UP = f"{INTERNAL}.snapshots.look-up"
# The keeper answers within this time, whether or not the restore is over.
ANSWER_SECONDS = 2
# Long enough for a standby to take over.
KEEPER_SILENCE_SECONDS = 30
RETRY_SECONDS = 0.25
NO_KEEPER = "no snapshot-keeper answers: snapshots need that service, and the CRD of Checkpoint"


class RestoreNeed(Model):
    """Starts a restore, or keeps it going. One that nobody asks for any more is stopped."""

    owner: str
    checkpoint_namespace: str
    checkpoint_name: str
    checkpoint_uid: str
    cluster: str
    namespace: str
    sandbox_name: str
    pod_uid: str
    boot: str
    """The run of the agent that is meant. One that restarts has lost its files."""
    for_preparation: bool = False
    """The snapshot is the one that the Sandbox's preparation names, so it need not be claimed."""


class RestoreProgress(Reply):
    done: bool = False
    restored_bytes: int = 0


async def hold(hub: Kube, checkpoint: Checkpoint, holder: str, until: float) -> Checkpoint:
    """Keeps a snapshot until `release`, or until that time of the hub's. Raises not_found if it is gone."""
    held = await _annotate(hub, checkpoint, hold_annotation(holder, until))
    if held is None or held.phase is Phase.TERMINATING:
        raise SandfleetError(Code.NOT_FOUND, f"snapshot {checkpoint.id} has been deleted")
    return held


async def release(hub: Kube, checkpoint: Checkpoint, holder: str) -> None:
    await _annotate(hub, checkpoint, hold_annotation(holder, None))


async def note_damage(hub: Kube, checkpoint: Checkpoint, found_at: float | None) -> None:
    """Without a time, takes the note away."""
    await _annotate(
        hub, checkpoint, {DAMAGED_AT_ANNOTATION: None if found_at is None else format_time(found_at)}
    )


async def _annotate(hub: Kube, checkpoint: Checkpoint, change: dict[str, str | None]) -> Checkpoint | None:
    """Guarded by the UID alone, so that holders never conflict with each other."""
    patch = {"metadata": {"uid": checkpoint.uid, "annotations": change}}
    cluster, namespace, name = checkpoint.key
    try:
        return Checkpoint.read(cluster, await hub.patch(CHECKPOINTS, namespace, name, patch))
    except (Conflict, NotFound, Rejected) as error:
        if isinstance(error, Rejected) and "metadata.uid" not in str(error):
            raise
        return None


async def keeper_answers(bus: Bus) -> bool:
    """Whether any replica of the snapshot keeper is there, and has its Checkpoints."""
    try:
        await bus.request(PING, b"", timeout=ANSWER_SECONDS)
    except BusError:
        return False
    return True


async def is_missing(bus: Bus, checkpoint: Checkpoint) -> bool:
    """Whether the keeper finds that the store lacks a part of it. False if the keeper cannot tell."""
    try:
        return bool(await bus.request(LOOK_UP, checkpoint.id.encode(), timeout=ANSWER_SECONDS))
    except BusError:
        return False


async def restore(
    bus: Bus, checkpoint: Checkpoint, owner: str, target: Sandbox, boot: str, *, for_preparation: bool = False
) -> None:
    """Returns once the target has the whole snapshot. It may be cancelled, and called again by any replica.

    After a `SandfleetError` the target may hold a part of it, and must not be handed out.
    """
    assert target.pod_uid
    need = RestoreNeed(
        owner=owner,
        checkpoint_namespace=checkpoint.key.namespace,
        checkpoint_name=checkpoint.key.name,
        checkpoint_uid=checkpoint.uid,
        cluster=target.key.cluster,
        namespace=target.key.namespace,
        sandbox_name=target.key.name,
        pod_uid=target.pod_uid,
        boot=boot,
        for_preparation=for_preparation,
    )
    heard_at = time.monotonic()
    while True:
        try:
            answer = await bus.request(
                RESTORE, need.encode(), headers=tracing.headers(), timeout=2 * ANSWER_SECONDS
            )
        except BusError:
            if time.monotonic() - heard_at > KEEPER_SILENCE_SECONDS:
                raise SandfleetError(Code.UNAVAILABLE, NO_KEEPER) from None
            await asyncio.sleep(RETRY_SECONDS)
            continue
        heard_at, progress = time.monotonic(), RestoreProgress.model_validate_json(answer)
        if error := progress.error:
            raise SandfleetError(error.code, error.message, error.retryable)
        if progress.done:
            return

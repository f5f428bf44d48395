"""The annotation in which a write notes who made it, so that no crash parts an act from its audit event."""

import secrets
from collections.abc import Iterable

from pydantic import ValidationError

from sandfleet.claimer.model.record import StoredModel
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.kube import Json
from sandfleet.messages.actors import KUBECTL, OWNER, PAUSE_TIMER, SANDFLEET, Actor
from sandfleet.messages.event_types import Act
from sandfleet.resources import names
from sandfleet.resources.keys.signing import Keyring

MAX_ACTS = 32


class NotedAct(StoredModel):
    id: str
    act: str
    actor: Actor
    at: float
    what: str


class Trail(StoredModel):
    claimed_by: Actor = OWNER
    paused: bool = False
    """What `spec.paused` was after the last act. If that differs now, somebody else has changed it."""
    timed_pause: str | None = None
    """The pod keeper's mark of the last pause on time that is accounted for."""
    acts: tuple[NotedAct, ...] = ()
    """The latest, and any that were not known to be stored when it was written."""

    def keeping(self, acts: Iterable[NotedAct], **changes: object) -> "Trail":
        """If there are too many, changes of times give way first."""
        kept = list(acts)
        while len(kept) > MAX_ACTS:
            kept.remove(next((each for each in kept if each.act == Act.TIMES_CHANGED), kept[0]))
        return self.model_copy(update={"acts": tuple(kept), **changes})


def noted(act: Act, actor: Actor, what: str, now: float) -> NotedAct:
    return NotedAct(id=secrets.token_hex(8), act=act, actor=actor, at=now, what=what)


def with_trail(patch: Json, trail: Trail, keys: Keyring, key_id: str, uid: str) -> Json:
    """Signed for that object, so that whoever may edit it cannot put words into another's mouth."""
    text, meta = trail.model_dump_json(exclude_defaults=True), patch.get("metadata", {})
    signed = f"{key_id}.{keys.sign_like(key_id, f'audit {uid} {text}')}.{text}"
    return patch | {
        "metadata": meta | {"annotations": meta.get("annotations", {}) | {names.AUDIT_ANNOTATION: signed}}
    }


def read_trail(signed: str | None, keys: Keyring, uid: str) -> Trail | None:
    try:
        key_id, signature, text = (signed or "").split(".", 2)
        is_ours = keys.is_signed_like(key_id, f"audit {uid} {text}", signature)
        return Trail.model_validate_json(text) if is_ours else None
    except (ValueError, ValidationError):
        return None


def trail_of(sandbox: CachedSandbox, keys: Keyring) -> Trail:
    """Without one, a pause that a claimer has taken up is from before there were trails."""
    is_old_pause = sandbox.kept_until is not None or sandbox.active_pause is not None
    return read_trail(sandbox.audit_trail, keys, sandbox.uid) or Trail(paused=is_old_pause)


def unnoted_acts(sandbox: CachedSandbox, trail: Trail, now: float) -> list[NotedAct]:
    """The pause or the resume that the pod keeper or kubectl has made since the trail was written."""
    if sandbox.pause_asked == trail.paused:
        return []
    if not sandbox.pause_asked:
        return [noted(Act.RESUMED, KUBECTL, "resumed", now)]
    if sandbox.timed_pause not in (None, trail.timed_pause):
        return [noted(Act.PAUSED, PAUSE_TIMER, "paused", now)]
    is_fallback = sandbox.resume_failure is not None or sandbox.would_roll_back
    return [noted(Act.PAUSED, SANDFLEET if is_fallback else KUBECTL, "paused", now)]


def acts_in(patch: Json, sandbox: CachedSandbox, actor: Actor, now: float) -> list[NotedAct]:
    """What a patch of a sandbox that was handed out does."""
    spec, annotations = patch.get("spec", {}), patch.get("metadata", {}).get("annotations", {})
    if spec.get("paused", sandbox.pause_asked) != sandbox.pause_asked:
        act = Act.PAUSED if spec["paused"] else Act.RESUMED
        return [noted(act, actor, act.value, now)]
    if annotations.get(names.NETWORK_ANNOTATION, sandbox.stored_rules) != sandbox.stored_rules:
        return [noted(Act.NETWORK_CHANGED, actor, "changed the network rules of", now)]
    if "template" in spec:
        return [noted(Act.IMAGE_CHANGED, actor, "changed the image of", now)]
    if spec.keys() & {"pauseTime", "shutdownTime"} and actor != SANDFLEET:
        return [noted(Act.TIMES_CHANGED, actor, "changed the times of", now)]
    return []

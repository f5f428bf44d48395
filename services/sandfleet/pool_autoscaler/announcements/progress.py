"""An announcement's status. Pure."""

from sandfleet.messages.announcements import AnnouncementState as State
from sandfleet.messages.base import format_time, moment
from sandfleet.pool_autoscaler.announcements.limits import Grant
from sandfleet.pool_autoscaler.announcements.warming import Decision
from sandfleet.resources.conditions import MAX_MESSAGE_CHARS
from sandfleet.resources.sandboxes.announcement import Announcement
from sandfleet.resources.schemas.announcement_models import AnnouncementStatus

_ENDINGS = {
    State.USED: "all {count} were claimed",
    State.LAPSED: "its hold ended with {used} of {count} claimed",
    State.CANCELLED: "it was cancelled with {used} of {count} claimed",
}


def ended(
    announcement: Announcement, used: int, state: State, now: float, why: str = ""
) -> AnnouncementStatus:
    message = why or _ENDINGS[state].format(used=used, count=announcement.spec.count)
    return _status(announcement, used, state, message, now, ended_at=moment(int(now)))


def scheduled(announcement: Announcement, used: int, begins_at: float, now: float) -> AnnouncementStatus:
    return _status(announcement, used, State.SCHEDULED, f"warming begins at {format_time(begins_at)}", now)


def without_pool(announcement: Announcement, used: int, now: float) -> AnnouncementStatus:
    _, namespace, name = announcement.pool_key
    return _status(announcement, used, State.BLOCKED, f"namespace {namespace} has no pool {name}", now)


def warming(
    announcement: Announcement, used: int, grant: Grant, decision: Decision, note: str, now: float
) -> AnnouncementStatus:
    """`decision.available` is what the announcements that are due earlier have left."""
    wanted, ready = announcement.spec.count - used, min(grant.count, decision.available)
    where = ", ".join(each.name for each in decision.clusters if each.share) + note
    problems = [f"{each.name}: {each.problem}" for each in decision.clusters if each.problem]
    stays_ready = announcement.state is State.READY and not decision.is_short and not grant.limit
    ready_at = announcement.status.ready_at
    if ready >= wanted or stays_ready:
        state, message, ready_at = State.READY, f"ready in {where}", ready_at or moment(int(now))
    elif grant.limit:
        state, message = State.BLOCKED, f"only {grant.count} are warmed: {grant.limit}"
    elif not decision.is_placed:
        state, message = State.BLOCKED, f"no cluster can take the rest{note}: {'; '.join(problems)}"
    else:
        state, message = State.WARMING, f"warming in {where}"
    more = {"ready": ready, "ready_at": ready_at, "clusters": decision.clusters}
    return _status(announcement, used, state, message, now, **more)


def _status(
    announcement: Announcement, used: int, state: State, message: str, now: float, **more: object
) -> AnnouncementStatus:
    old = announcement.status
    fields = {
        "phase": state.capitalize(),
        "message": message[:MAX_MESSAGE_CHARS],
        "used": used,
        "clusters": [],
        "accepted_at": old.accepted_at or (None if state is State.REFUSED else moment(now)),
        "due_at": moment(announcement.due_at),
        "ready_at": old.ready_at,
    }
    return AnnouncementStatus.model_validate(fields | more)

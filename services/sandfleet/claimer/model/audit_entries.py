"""A sandbox's audit events. Pure."""

from collections.abc import Mapping

from sandfleet.claimer.model.audit_trail import NotedAct
from sandfleet.messages.actors import KUBECTL, LIFETIME_TIMER, SANDFLEET, UNKNOWN, Actor
from sandfleet.messages.event_types import Act
from sandfleet.messages.replies import SandboxInfo
from sandfleet.runtime.audit.log import Entry

# A sandbox has one event of each of these names.
CLAIM, END = "claim", "end"
_ENDERS = {"expired": LIFETIME_TIMER, "deleted": KUBECTL, "released": UNKNOWN}
# A Sandbox has the time of its claim in whole seconds.
_ROUNDING_SECONDS = 2

About = Mapping[str, str | list[str] | None]


def about(sandbox: SandboxInfo) -> dict[str, str | list[str] | None]:
    return {
        "cluster": sandbox.cluster,
        "namespace": sandbox.namespace,
        "pool": sandbox.pool or None,
        "owner": sandbox.owner or None,
        "claim": sandbox.claim or None,
        "sandbox": sandbox.id,
        "template": sandbox.template,
        "build": sandbox.build,
        "features": sandbox.features,
    }


def claim_entry(sandbox: SandboxInfo, actor: Actor, now: float) -> Entry:
    at = sandbox.claimed_at.timestamp() if sandbox.claimed_at else now
    at = now if now - at < _ROUNDING_SECONDS else at
    return Entry(CLAIM, Act.CLAIMED, actor, at, f"claimed {sandbox.name}", about(sandbox))


def end_entry(ended: SandboxInfo, now: float) -> Entry:
    """It leaves out the ending's message, which a sandbox may have written."""
    at, reason = ended.ended_at.timestamp() if ended.ended_at else now, ended.reason or ""
    actor, where = ended.ended_by or _ENDERS.get(reason, SANDFLEET), about(ended) | {"reason": reason}
    if reason == "released":
        return Entry(END, Act.RELEASED, actor, at, f"released {ended.name}", where)
    return Entry(END, Act.ENDED, actor, at, f"{ended.name} ended", where)


def unexplained_end_entry(claimed: About, now: float) -> Entry:
    """For a sandbox that went while no claimer looked, and left no note."""
    return Entry(END, Act.ENDED, UNKNOWN, now, "its Sandbox is gone", {**claimed, "reason": "deleted"})


def act_entry(act: NotedAct, name: str, where: About) -> Entry:
    return Entry(act.id, act.act, act.actor, act.at, f"{act.what} {name}".rstrip(), where)

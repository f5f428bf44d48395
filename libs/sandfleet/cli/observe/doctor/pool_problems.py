"""Finds the pools, in the hub or in a member, whose status says that they are refused something."""

from sandfleet.bus import Bus
from sandfleet.cli.observe.doctor.findings import Finding, failed, ok, some, unchecked
from sandfleet.client.observe import tail_objects, watched_clusters
from sandfleet.kube import Key
from sandfleet.messages.streams import ObjectMessage
from sandfleet.messages.subjects import resource_tokens
from sandfleet.resources import conditions
from sandfleet.resources.names import SANDBOX_SETS

_POOLS = resource_tokens(SANDBOX_SETS.group, SANDBOX_SETS.version, SANDBOX_SETS.plural)


async def check(bus: Bus, name: str, refusal: str) -> list[Finding]:
    """Reads what the watcher has published, since that needs no member's credentials."""
    if not await watched_clusters(bus):
        return [unchecked(name, "needs the watcher")]
    problems: dict[Key, str] = {}
    async for delivery in tail_objects(bus, None, _POOLS, since=0, follow=False):
        change = ObjectMessage.model_validate_json(delivery.body)
        status = change.object.get("status", {}) if change.type == "put" else {}
        problems[Key.of(change.cluster, change.object)] = conditions.find(status, "Ready").get("message", "")
    return judge(problems, name, refusal)


def judge(problems: dict[Key, str], name: str, refusal: str) -> list[Finding]:
    """One finding for each cluster, with the cause that its first pool gives, from the words `refusal` on."""
    refused: dict[str, list[Key]] = {}
    for pool in sorted(problems):
        if refusal in problems[pool]:
            refused.setdefault(pool.cluster, []).append(pool)
    return [
        failed(
            name,
            f"the sandboxes of {some([str(pool) for pool in pools])} cannot have one",
            problems[pools[0]][problems[pools[0]].index(refusal) :],
        )
        for pools in refused.values()
    ] or [ok(name, "no pool is refused one")]

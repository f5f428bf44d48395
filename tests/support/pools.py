"""What the tests of pools look at."""

from collections import Counter

from sandfleet.kube.resource import EVENTS
from sandfleet.resources.names import SANDBOXES
from tests.support.waiting import eventually
from tests.support.world import is_ready, name_of


class Census:
    """Replays the API server's own watch of a namespace's members, so no moment goes unseen."""

    def __init__(self, world, namespace=None):
        self._world = world
        self._namespace = namespace or world.namespace
        self._counts = []

    async def begin(self):
        self._members, self._version = await self._snapshot()
        return self

    async def history(self):
        """After each change up to now: the number of members, and how many of them were ready."""
        present, _ = await self._snapshot()
        await eventually(lambda: self._replay_past(present))
        return self._counts

    async def _snapshot(self):
        [page] = [page async for page in self._world.kube.pages(SANDBOXES, self._namespace, size=5000)]
        members = {name_of(obj): _state(obj) for obj in page["items"] if "ownerReferences" in obj["metadata"]}
        return members, page["metadata"]["resourceVersion"]

    async def _replay_past(self, present):
        members, has_passed = self._members, self._members == present
        fields = f"metadata.namespace={self._namespace}"
        async for events in self._world.kube.watch(SANDBOXES, self._version, seconds=1, fields=fields):
            for event in (event for event in events if event["type"] != "BOOKMARK"):
                obj = event["object"]
                self._version, _ = members[name_of(obj)] = _state(obj)
                if event["type"] == "DELETED" or "ownerReferences" not in obj["metadata"]:
                    del members[name_of(obj)]
                self._counts.append((len(members), sum(ready for _, ready in members.values())))
                has_passed |= members == present
        return has_passed


def _state(member):
    return member["metadata"]["resourceVersion"], is_ready(member)


async def events_about(world, kind):
    return [event for event in await world.objects(EVENTS) if event["involvedObject"]["kind"] == kind]


async def kubernetes_events(world):
    return Counter({event["reason"]: event["count"] for event in await events_about(world, "SandboxSet")})

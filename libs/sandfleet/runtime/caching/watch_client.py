"""Asking the watcher for a watch, which is also how its heartbeat is heard."""

from sandfleet.bus import Bus, BusError, NoResponders
from sandfleet.kube import Resource
from sandfleet.messages import subjects
from sandfleet.messages.internal import WatchNeed, WatchReport

HEARTBEAT_SECONDS = 2
# A quiet watch proves itself only by ending on time, so each is short.
WATCH_SECONDS = (7, 10)
MAX_QUIET_SECONDS = WATCH_SECONDS[1] + 2
PURGE_SECONDS = 30


class Watch:
    """One reader's request to the watcher, for one resource of one cluster."""

    def __init__(self, bus: Bus, cluster: str, resource: Resource, *, labels: str = "", by: str = "") -> None:
        self._bus = bus
        self._need = WatchNeed(
            cluster=cluster,
            group=resource.group,
            version=resource.version,
            plural=resource.plural,
            labels=labels,
            by=by,
        )
        self.key = (cluster, resource.group, resource.version, resource.plural, labels, by)
        kind = subjects.resource_tokens(resource.group, resource.version, resource.plural)
        self._subject = f"{subjects.WATCH}.{subjects.token(cluster)}.{kind}"
        self.stream = subjects.objects_stream(cluster)
        self.subject_filter = f"{subjects.OBJECTS}.{subjects.token(cluster)}.{kind}.>"

    async def renew(self) -> WatchReport:
        return await self._ask(self._need, HEARTBEAT_SECONDS)

    async def withdraw(self) -> None:
        if error := (await self._ask(self._need.model_copy(update={"withdrawn": True}), PURGE_SECONDS)).error:
            raise BusError(error)

    async def _ask(self, need: WatchNeed, seconds: float) -> WatchReport:
        try:
            return WatchReport.model_validate_json(
                await self._bus.request(self._subject, need.encode(), timeout=seconds)
            )
        except NoResponders:
            raise BusError(f"no watcher is active for cluster {need.cluster}") from None

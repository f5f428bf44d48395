"""What the service sets up for announcements."""

from collections.abc import Callable, Coroutine
from typing import Any

from sandfleet.kube import HUB, Key, clock
from sandfleet.pool_autoscaler.announcements.controller import Announcements
from sandfleet.pool_autoscaler.announcements.limits import Limits
from sandfleet.pool_autoscaler.announcements.places import Places
from sandfleet.pool_autoscaler.settings import PoolAutoscalerSettings
from sandfleet.pool_autoscaler.sizes import SizedPool
from sandfleet.resources.names import ANNOUNCEMENTS
from sandfleet.resources.sandboxes.announcement import Announcement
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime

RULES = (Rule(ANNOUNCEMENTS, ("get", "delete")), Rule(ANNOUNCEMENTS, ("patch",), "status"))


def set_up(
    runtime: Runtime[PoolAutoscalerSettings],
    pools: Cache[SizedPool],
    max_replicas: Callable[[Key], int | None],
    warm_budget: Callable[[str], int],
) -> tuple[Announcements, Callable[[], Coroutine[Any, Any, None]]]:
    """Returns the controller, which is to be given the reports of demand, and its work for a term."""

    def owner_of_pool(key: Key) -> str | None:
        return pool.owner if (pool := pools.get(key)) else None

    settings = runtime.settings
    cache = runtime.cache(ANNOUNCEMENTS, Announcement.read, where=HUB.__eq__)
    limits = Limits(
        settings.announcement_lead_seconds, settings.max_announced, max_replicas, owner_of_pool, warm_budget
    )
    places = Places(pools, runtime.clusters, runtime.hosts, runtime.can_write)
    controller = Announcements(cache, pools, places, limits, runtime.events, runtime.recorder, clock.now)
    # One worker, since pools share their owners' limits.
    loop = runtime.reconciler(
        controller.reconcile,
        name="announcements",
        keys=controller.keys,
        clusters=lambda: [HUB],
        now=clock.now,
    )
    cache.on_change(controller.on_change)
    controller.due.connect(loop.enqueue)

    async def run_term() -> None:
        try:
            await loop.run()
        finally:
            controller.end_term()

    return controller, run_term

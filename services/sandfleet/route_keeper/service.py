import functools

from sandfleet.bus.permissions import writing_latest_values
from sandfleet.messages import subjects
from sandfleet.resources.names import SANDBOXES
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.route_keeper.keeper import RouteKeeper
from sandfleet.route_keeper.settings import RouteKeeperSettings
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service

WORKERS = 32


async def run(runtime: Runtime[RouteKeeperSettings]) -> None:
    assert runtime.replica
    sandboxes = runtime.cache(SANDBOXES, Sandbox.read)
    keeper = RouteKeeper(
        runtime.settings, runtime.bus, runtime.replica, runtime.clusters, runtime.hosts, sandboxes
    )
    loop = runtime.reconciler(
        keeper.reconcile,
        keys=keeper.keys,
        workers=WORKERS,
        clusters=keeper.clusters,
        # A member that has left has no caches, and its routes must still go.
        needs=lambda cluster: [] if keeper.has_left(cluster) else None,
        while_stale=keeper.while_stale,
    )
    sandboxes.on_change(keeper.on_change)
    runtime.hosts.cache.on_change(keeper.on_member_change)
    keeper.due.connect(loop.enqueue)
    keep = functools.partial(keeper.load_and_keep, loop)
    await runtime.lead(lambda: runtime.keep_running(f"stream {subjects.ROUTES_STREAM}", keep))


SERVICE = Service(
    name="route-keeper",
    summary="Turns Sandboxes into routes and repairs the route table.",
    settings=RouteKeeperSettings,
    run=run,
    elected=True,
    sharded_by="namespace",
    serves_hosts=True,
    probes_idle_hosts=False,
    reconciles=True,
    caches=(SANDBOXES,),
    rules=(Rule(SANDBOXES, ("get",)),),
    publishes=(f"{subjects.ROUTES}.>", *writing_latest_values(subjects.ROUTES_STREAM)),
)

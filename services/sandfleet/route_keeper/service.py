from sandfleet.bus.permissions import writing_latest_values
from sandfleet.messages import subjects
from sandfleet.resources.names import SANDBOXES
from sandfleet.route_keeper.keeper import RouteKeeper
from sandfleet.route_keeper.settings import RouteKeeperSettings
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service


async def run(runtime: Runtime[RouteKeeperSettings]) -> None:
    await runtime.lead(RouteKeeper(runtime).run_term)


SERVICE = Service(
    name="route-keeper",
    summary="Turns Sandboxes into routes and repairs the route table.",
    settings=RouteKeeperSettings,
    run=run,
    elected=True,
    sharded_by="namespace",
    serves_hosts=True,
    reconciles=True,
    caches=(SANDBOXES,),
    rules=(Rule(SANDBOXES, ("get",)),),
    publishes=(f"{subjects.ROUTES}.>", *writing_latest_values(subjects.ROUTES_STREAM)),
)

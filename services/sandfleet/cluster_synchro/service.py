import asyncio
from typing import TYPE_CHECKING

from prometheus_client import REGISTRY

from sandfleet.bus.permissions import reading
from sandfleet.cluster_synchro.gauges import ClusterGauges
from sandfleet.cluster_synchro.manager import Manager
from sandfleet.cluster_synchro.settings import SynchroSettings
from sandfleet.inventory.model import InventoryError
from sandfleet.kube.resource import CRDS
from sandfleet.messages import subjects
from sandfleet.resources.keys.secret_access import MEMBER_SECRETS_ROLE
from sandfleet.resources.names import PEDIA_CLUSTERS, SYNC_RESOURCES
from sandfleet.runtime.rbac import Rule, keeping_role
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import race
from sandfleet.runtime.telemetry.health import StartError
from sandfleet.runtime.telemetry.readiness import Gate

if TYPE_CHECKING:
    from sandfleet.inventory.store import Inventory

DATABASE_CHECK_SECONDS = 2


async def run(runtime: Runtime[SynchroSettings]) -> None:
    from sandfleet.inventory.store import Inventory  # Late: every command loads this module.

    try:
        inventory = Inventory(runtime.settings.database_url.get_secret_value())
    except InventoryError as error:
        raise StartError(f"--database-url: {error}") from None
    try:
        manager = Manager(runtime, inventory)
        REGISTRY.register(ClusterGauges(manager))
        gate = runtime.readiness.gate("the database")
        await race(_keep_schema(gate, inventory), runtime.lead(manager.run_term))
    finally:
        await inventory.close()


async def _keep_schema(gate: Gate, inventory: "Inventory") -> None:
    while True:
        try:
            await inventory.migrate()
            gate.open()
        except InventoryError as error:
            gate.close(error)
        await asyncio.sleep(DATABASE_CHECK_SECONDS)


SERVICE = Service(
    name="cluster-synchro",
    summary="Follows each PediaCluster's life and health, and stores its objects in the inventory.",
    settings=SynchroSettings,
    run=run,
    elected=True,
    sharded_by="cluster",
    reconciles=True,
    caches=(PEDIA_CLUSTERS, SYNC_RESOURCES),
    rules=(
        Rule(PEDIA_CLUSTERS, ("get", "patch")),
        Rule(PEDIA_CLUSTERS, ("patch",), "status"),
        Rule(SYNC_RESOURCES, ("get",)),
        Rule(CRDS, ("get", "list")),
    ),
    system_rights=(keeping_role(MEMBER_SECRETS_ROLE),),
    secret_roles=(MEMBER_SECRETS_ROLE,),
    publishes=(f"{subjects.WATCH}.>", f"{subjects.FORGET}.*", *reading("*", f"{subjects.OBJECTS}.>")),
)

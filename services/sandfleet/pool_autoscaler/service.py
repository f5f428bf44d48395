import asyncio

from sandfleet.kube import HUB
from sandfleet.messages import demand
from sandfleet.pool_autoscaler.settings import PoolAutoscalerSettings
from sandfleet.resources.declared import Declared
from sandfleet.resources.names import POOL_AUTOSCALERS, SANDBOX_SETS
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service


async def run(runtime: Runtime[PoolAutoscalerSettings]) -> None:
    runtime.cache(POOL_AUTOSCALERS, Declared.read, where=HUB.__eq__)
    runtime.cache(SANDBOX_SETS, Pool.read)
    await runtime.lead(asyncio.Event().wait)


SERVICE = Service(
    name="pool-autoscaler",
    summary="Sizes each pool that has a PoolAutoscaler.",
    settings=PoolAutoscalerSettings,
    run=run,
    elected=True,
    serves_hosts=True,
    reconciles=True,
    caches=(POOL_AUTOSCALERS, SANDBOX_SETS),
    rules=(Rule(SANDBOX_SETS, ("get", "patch")),),
    subscribes=(demand.SUBJECT,),
)

import asyncio
from collections.abc import Callable

from nats.aio.msg import Msg
from pydantic import ValidationError

from sandfleet.kube import HUB, clock
from sandfleet.kube.resource import EVENTS
from sandfleet.messages import demand
from sandfleet.messages.activity import ACTIVITY_SUBJECT
from sandfleet.pool_autoscaler.activity import Activity
from sandfleet.pool_autoscaler.announcements import wiring as announcing
from sandfleet.pool_autoscaler.autoscalers import Autoscaler, Autoscalers
from sandfleet.pool_autoscaler.budgets import Budgets
from sandfleet.pool_autoscaler.ready_times import ReadyTimes, Start
from sandfleet.pool_autoscaler.reporter import Reporter
from sandfleet.pool_autoscaler.scaler import Scaler
from sandfleet.pool_autoscaler.settings import PoolAutoscalerSettings
from sandfleet.pool_autoscaler.sizes import PoolSizes, SizedPool
from sandfleet.resources.declared import Declared
from sandfleet.resources.names import ANNOUNCEMENTS, POOL_AUTOSCALERS, SANDBOX_OWNERS, SANDBOX_SETS, SANDBOXES
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import race


async def run(runtime: Runtime[PoolAutoscalerSettings]) -> None:
    settings = runtime.settings
    pools = runtime.cache(SANDBOX_SETS, SizedPool.read)
    owners = runtime.cache(SANDBOX_OWNERS, Declared.read, where=HUB.__eq__)
    autoscalers = Autoscalers(runtime.cache(POOL_AUTOSCALERS, Autoscaler.read, where=HUB.__eq__))
    starts = runtime.cache(SANDBOXES, Start.read, where=lambda _: len(autoscalers.cache) > 0, optional=True)
    sizes = PoolSizes(pools, runtime.hosts)
    budgets = Budgets(owners, sizes, settings.default_max_warm_sandboxes)
    reporter = Reporter(autoscalers.cache, runtime.events, runtime.recorder)
    scaler = Scaler(autoscalers, sizes, budgets, reporter, settings.time_zone)
    announcements, run_announcements = announcing.set_up(
        runtime, pools, autoscalers.max_replicas, budgets.limit
    )

    loop = runtime.reconciler(
        scaler.reconcile,
        keys=autoscalers.pool_keys,
        clusters=lambda: [HUB],
        while_stale=scaler.while_stale,
        now=clock.now,
    )

    def follow_starts_if_needed(old: Autoscaler | None, new: Autoscaler | None) -> None:
        if not (old and new):
            runtime.caches.adjust()

    autoscalers.cache.on_change(follow_starts_if_needed)
    autoscalers.cache.on_change(scaler.on_autoscaler_change)
    pools.on_change(budgets.on_pool_change)
    pools.on_change(scaler.on_pool_change)
    owners.on_change(budgets.on_owner_change)
    starts.on_change(ReadyTimes(scaler.on_ready_time).on_change)
    budgets.due.connect(loop.enqueue)
    scaler.due.connect(loop.enqueue)
    scaler.due_within.connect(loop.enqueue_within)

    activity = Activity(runtime.bus, pools, autoscalers)
    pools.on_change(activity.on_pool_change)
    reporter.has_resized.connect(activity.on_resized)
    runtime.spawn(runtime.keep_running("the pools' history", activity.record))

    async def receive(message: Msg) -> None:
        try:
            report = demand.DemandReport.model_validate_json(message.data)
        except ValidationError:
            return
        scaler.on_report(report, announcements.use_up(report))

    async def listen(ready: Callable[[], object]) -> None:
        async with runtime.bus.subscription(demand.SUBJECT, receive):
            ready()
            await asyncio.Event().wait()

    async def run_term() -> None:
        try:
            await race(
                runtime.keep_running("the claimers' reports", listen),
                runtime.keep_running("questions about pools", activity.serve),
                loop.run(),
                run_announcements(),
            )
        finally:
            scaler.end_term()

    await runtime.lead(run_term)


SERVICE = Service(
    name="pool-autoscaler",
    summary="Sizes each pool that has a PoolAutoscaler, and warms sandboxes for announced demand.",
    settings=PoolAutoscalerSettings,
    run=run,
    elected=True,
    serves_hosts=True,
    reconciles=True,
    caches=(POOL_AUTOSCALERS, SANDBOX_SETS, SANDBOXES, SANDBOX_OWNERS, ANNOUNCEMENTS),
    rules=(
        Rule(SANDBOX_SETS, ("get", "patch")),
        Rule(POOL_AUTOSCALERS, ("get",)),
        Rule(POOL_AUTOSCALERS, ("patch",), "status"),
        Rule(EVENTS, ("create", "patch")),
        *announcing.RULES,
    ),
    subscribes=(demand.SUBJECT, ACTIVITY_SUBJECT),
)

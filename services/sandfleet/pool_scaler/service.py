from sandfleet.kube import Key, clock
from sandfleet.kube.resource import EVENTS
from sandfleet.pool_scaler.ignored import IgnoredFieldWarnings
from sandfleet.pool_scaler.scaler import PoolScaler
from sandfleet.pool_scaler.settings import PoolScalerSettings
from sandfleet.pool_scaler.writes import SandboxWrites
from sandfleet.resources.declared import Declared
from sandfleet.resources.names import SANDBOX_SETS, SANDBOX_TEMPLATES, SANDBOXES
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import race


async def run(runtime: Runtime[PoolScalerSettings]) -> None:
    settings, clusters = runtime.settings, runtime.clusters
    pools = runtime.cache(SANDBOX_SETS, Pool.read)
    templates = runtime.cache(SANDBOX_TEMPLATES, Declared.read)
    # A trial that is claimed and released at once may show its claim only in its tombstone.
    sandboxes = runtime.cache(SANDBOXES, Sandbox.read, emit_final_state=lambda _: True)
    writes = SandboxWrites(sandboxes, runtime.kube, runtime.can_write, runtime.events, runtime.recorder)
    scaler = PoolScaler(settings, clusters, pools, templates, sandboxes, writes, runtime.can_write)
    warnings = IgnoredFieldWarnings(templates, runtime.kube)

    async def report_stale(key: Key) -> float | None:
        can_report = runtime.leading and clusters.is_reachable(key.cluster) and runtime.loaded(key.cluster)
        return await scaler.report_stale(key) if can_report else None

    loop = runtime.reconciler(
        scaler.reconcile, keys=pools.keys, workers=settings.workers, while_stale=report_stale, now=clock.now
    )
    warnings_loop = runtime.reconciler(warnings.warn, name="ignored-fields", keys=warnings.keys)
    pools.on_change(scaler.on_pool_change)
    templates.on_change(warnings.on_change)
    templates.on_change(scaler.on_template_change)
    sandboxes.on_change(scaler.on_sandbox_change)
    scaler.due.connect(loop.enqueue)
    scaler.due_within.connect(loop.enqueue_within)
    warnings.due.connect(warnings_loop.enqueue)

    async def run_term() -> None:
        try:
            await race(loop.run(), warnings_loop.run())
        finally:
            scaler.end_term()

    await runtime.lead(run_term)


SERVICE = Service(
    name="pool-scaler",
    summary="Keeps each SandboxSet full and current.",
    settings=PoolScalerSettings,
    run=run,
    elected=True,
    sharded_by="namespace",
    serves_hosts=True,
    probes_idle_hosts=False,
    reconciles=True,
    caches=(SANDBOX_SETS, SANDBOX_TEMPLATES, SANDBOXES),
    rules=(
        Rule(SANDBOXES, ("get", "list", "create", "delete")),
        Rule(SANDBOX_SETS, ("get",)),
        Rule(SANDBOX_SETS, ("patch",), "status"),
        Rule(SANDBOX_TEMPLATES, ("get",)),
        Rule(EVENTS, ("create", "patch")),
    ),
)

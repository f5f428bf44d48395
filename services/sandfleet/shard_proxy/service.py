import asyncio
import contextlib

from prometheus_client import Gauge

from sandfleet.kube import Kube
from sandfleet.messages import shards
from sandfleet.runtime.election.shard_reporter import ShardReporter
from sandfleet.runtime.http.hardening import public_runner
from sandfleet.runtime.http.upstream import Upstream
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Sidecar
from sandfleet.runtime.telemetry.health import StartError, listening
from sandfleet.runtime.telemetry.readiness import Gate
from sandfleet.shard_proxy.handler import Handler
from sandfleet.shard_proxy.replica import ProxyReplica
from sandfleet.shard_proxy.settings import ProxySettings
from sandfleet.shard_proxy.state import StateDirectory

DRAIN_SECONDS = 1
POLL_SECONDS = 0.1

OUTDATED = Gauge("sandfleet_shard_proxy_outdated", "1 if it has been sent a spec that it cannot load.")
REPORTING = Gauge("sandfleet_shard_proxy_reporting", "1 if the sharder answered its last report.")


async def run(runtime: Runtime[ProxySettings]) -> None:
    settings = runtime.settings
    gate = runtime.readiness.gate("its first spec")
    directory = StateDirectory(settings.state_dir)
    try:
        replica = ProxyReplica(settings, directory)
        directory.write_kubeconfig(settings.url, settings.namespace)
    except OSError as error:
        raise StartError(f"cannot use --state-dir {settings.state_dir}: {error.strerror}") from None
    reporter = ShardReporter(runtime.bus, lambda: replica.report, replica.obey)
    OUTDATED.set_function(lambda: replica.report.unload_reason is not None)
    REPORTING.set_function(lambda: reporter.problem is None)

    async with (
        await Kube.connect(settings.kubeconfig, settings.context) as kube,
        contextlib.aclosing(Upstream(kube, settings.idle_seconds)) as upstream,
    ):
        if (await kube.credentials()).server == settings.url:
            raise StartError("its kubeconfig names the proxy itself: give --kubeconfig the real API server's")
        handler = Handler(settings, replica, upstream, reporter.changed)
        runner = public_runner(handler, max_open=settings.max_open, drain_seconds=DRAIN_SECONDS)
        async with listening(runner, settings.listen, "the API"):
            runtime.spawn(_become_ready(runtime, gate, replica, reporter))
            while not runtime.bus.connected:
                await asyncio.sleep(POLL_SECONDS)
            # It never says that it leaves, since the operator beside it may still run.
            await reporter.run()


async def _become_ready(
    runtime: Runtime[ProxySettings], gate: Gate, replica: ProxyReplica, reporter: ShardReporter
) -> None:
    while not replica.spec:
        gate.close(reporter.problem or replica.obstacle or "the sharder has none for it")
        await asyncio.sleep(POLL_SECONDS)
    gate.open()
    runtime.readiness.stop_requiring_nats()


SERVICE = Sidecar(
    name="shard-proxy",
    summary="Shows an unmodified operator one shard of its cluster, and gives each shard its own lock.",
    settings=ProxySettings,
    run=run,
    publishes=shards.REPLICA_PUBLISHES,
    subscribes=shards.REPLICA_SUBSCRIBES,
)

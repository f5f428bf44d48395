"""A service's process: its connections to NATS and Kubernetes, and its runtime."""

import asyncio
import contextlib
import gc
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import structlog
from nats.aio.msg import Msg

from sandfleet.bus import Bus, BusError, NatsSecurity
from sandfleet.kube import Kube
from sandfleet.kube.clock import HUB_CLOCK
from sandfleet.messages import subjects
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.program import Program
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service, Sidecar
from sandfleet.runtime.settings import KubeSettings, Settings, ShardSettings
from sandfleet.runtime.sharded_runtime import ShardedRuntime
from sandfleet.runtime.stopping import Stopping
from sandfleet.runtime.telemetry.health import serving_health

log = structlog.get_logger()


def main(service: Service, arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs the service until a signal stops it, and exits. `arguments` are by default the command line."""
    Program(service.name, service.summary, service.settings, partial(_serve, service))(arguments)


async def _serve(service: Service, settings: Settings, stopping: Stopping) -> None:
    async with contextlib.AsyncExitStack() as stack:
        hub, user_agent = None, f"sandfleet-{service.name}"
        if isinstance(settings, KubeSettings):
            hub = await Kube.connect(settings.kubeconfig, settings.context, agent=user_agent, clock=HUB_CLOCK)
        tasks = asyncio.TaskGroup()
        clusters = Clusters(hub, user_agent, tasks, probes_idle=service.probes_idle_hosts)
        stack.push_async_callback(clusters.close)
        url = settings.nats_url.get_secret_value() if settings.nats_url else None
        security = NatsSecurity(
            ca_file=settings.nats_ca_file,
            cert_file=settings.nats_cert_file,
            key_file=settings.nats_key_file,
            credentials_file=settings.nats_credentials_file,
        )
        bus = Bus(url, lambda error: log.warning("NATS error", error=str(error)), security=security)
        stack.push_async_callback(bus.close)
        await stack.enter_async_context(tasks)
        runtime: Runtime[Settings]
        if isinstance(settings, ShardSettings) and settings.sharding_config and not service.elected:
            runtime = ShardedRuntime(service, settings, bus, clusters, tasks, stopping)
        else:
            runtime = Runtime(service, settings, bus, clusters, tasks, stopping)
        health = await stack.enter_async_context(contextlib.AsyncExitStack())
        await health.enter_async_context(serving_health(settings.health_address, runtime.status))

        async def free_health_port() -> None:
            await stopping.handing_over.wait()
            await health.aclose()

        async def report_status(request: Msg) -> None:
            if request.reply and not stopping.asked.is_set():  # One that drains is no longer a replica.
                await bus.publish_best_effort(request.reply, (await runtime.status_with_retries()).encode())

        if isinstance(service, Sidecar):
            runtime.spawn(bus.connect(settings.instance, service.inbox_prefix))
        else:
            await bus.connect(settings.instance, service.inbox_prefix)
            bus.check_server_version()
            await stack.enter_async_context(bus.subscription(subjects.STATUS, report_status))
        # Imports and caches live long and hold no cycles, so scanning them often only stalls requests.
        gc.freeze()
        gc.set_threshold(20_000, 10, 10)
        runtime.spawn(free_health_port())
        runtime.spawn(runtime.run())
        await asyncio.shield(bus.closed)
        raise BusError(f"NATS at {bus.address} closed the connection for good: {bus.last_error}")

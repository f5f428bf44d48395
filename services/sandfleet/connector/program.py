import asyncio
import contextlib
from importlib.metadata import version

from sandfleet.connector import metrics
from sandfleet.connector.api_relay import ApiRelay, refuse_the_hub_itself
from sandfleet.connector.credentials import LinkCredentials
from sandfleet.connector.destinations import Destinations
from sandfleet.connector.links import Links
from sandfleet.connector.pods import SandboxPods
from sandfleet.connector.settings import ConnectorSettings
from sandfleet.kube import Kube
from sandfleet.link.sockets import keep_freed_memory
from sandfleet.messages.internal import ServiceStatus
from sandfleet.runtime.http.hardening import raise_open_files_limit
from sandfleet.runtime.program import Program
from sandfleet.runtime.stopping import Stopping
from sandfleet.runtime.telemetry.health import serving_health

NAME = "connector"


async def serve(settings: ConnectorSettings, stopping: Stopping) -> None:
    raise_open_files_limit()
    keep_freed_memory()
    credentials, release = LinkCredentials(settings.credentials_dir), version("sandfleet")
    if settings.hub_id:
        async with await Kube.connect(settings.kubeconfig, settings.context) as kube:
            await refuse_the_hub_itself(kube, settings.hub_id)
    async with (
        await Kube.connect(settings.kubeconfig, settings.context, agent=f"sandfleet-{NAME}") as kube,
        contextlib.AsyncExitStack() as health,
        asyncio.TaskGroup() as tasks,
    ):
        pods, folder = SandboxPods(kube), settings.api_relay_dir
        relay = ApiRelay(kube, folder, tasks.create_task) if folder else None
        destinations = Destinations(kube, pods, api_server=settings.api_server, relay=relay)
        links = Links(settings, credentials, destinations.connect, tasks.create_task)
        metrics.LINKS.set_function(lambda: links.ready)
        metrics.OPEN_STREAMS.set_function(lambda: links.open_streams)

        def status() -> ServiceStatus:
            waiting_for = [f"this cluster's Pods: {pods.problem}"] if pods.problem else []
            if stopping.asked.is_set():
                waiting_for.append("its last streams to end, since it is stopping")
            elif not links.ready:
                waiting_for.append(f"a link to {settings.hub}: {links.problem}")
            return ServiceStatus(
                service=NAME, instance=settings.instance, version=release, waiting_for=waiting_for
            )

        async def free_health_port() -> None:
            await stopping.handing_over.wait()
            await health.aclose()

        await health.enter_async_context(serving_health(settings.health_address, status))
        tasks.create_task(free_health_port())
        tasks.create_task(pods.follow())
        tasks.create_task(credentials.follow(links.review))
        keepers = [tasks.create_task(links.keep_one()) for _ in range(settings.links)]
        try:
            with stopping.deferred():
                await stopping.asked.wait()
                for keeper in keepers:
                    keeper.cancel()
                await links.drain()
            await asyncio.Future()  # The stop cancels this.
        finally:
            links.abort()


PROGRAM = Program(
    name=NAME,
    summary="Runs in a member, dials the hub, and carries the hub's traffic to sandboxes and the API server.",
    settings=ConnectorSettings,
    serve=serve,
)

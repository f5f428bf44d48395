"""A service's process: settings, logs, connections, signals and exit codes."""

import argparse
import asyncio
import contextlib
import gc
import sys
from collections.abc import Sequence
from typing import NoReturn

import structlog
from nats.aio.msg import Msg
from pydantic import ValidationError

from sandfleet.bus import Bus, BusError, NatsSecurity
from sandfleet.kube import CredentialsError, Kube
from sandfleet.kube.clock import HUB_CLOCK
from sandfleet.messages import subjects
from sandfleet.runtime import event_loop
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.logs import log_as_json
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service, Sidecar
from sandfleet.runtime.settings import KubeSettings, Settings
from sandfleet.runtime.stopping import Stopping
from sandfleet.runtime.telemetry.health import StartError, serving_health

log = structlog.get_logger()


def main(service: Service, arguments: Sequence[str] | None = None) -> NoReturn:
    """Runs the service until a signal stops it, and exits. `arguments` are by default the command line."""
    settings = _read_settings(service, sys.argv[1:] if arguments is None else arguments)
    log_as_json(service.name, settings)
    try:
        event_loop.run(_run_until_signalled(service, settings))
    except Exception as failure:
        error: BaseException = failure
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        is_explained = isinstance(error, StartError | CredentialsError | BusError)
        log.error("stopped by an error", error=str(error), exc_info=None if is_explained else failure)
        sys.exit(1)
    log.info("stopped")
    sys.exit(0)


def _read_settings(service: Service, arguments: Sequence[str]) -> Settings:
    parser = argparse.ArgumentParser(
        prog=f"sandfleet run {service.name}",
        description=service.summary,
        epilog="Each flag is also a variable: --log-level is SANDFLEET_LOG_LEVEL. The flag wins.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    for name, field in service.settings.model_fields.items():
        note = " Required." if field.is_required() else f" Default: {field.default}" if field.default else ""
        parser.add_argument(f"--{name.replace('_', '-')}", metavar="VALUE", help=f"{field.description}{note}")
    try:
        return service.settings(**vars(parser.parse_args(arguments)))
    except ValidationError as error:
        for problem in error.errors():  # Never the value, which may be a secret.
            name = str(problem["loc"][0])
            text = problem["msg"].removeprefix("Value error, ")
            print(f"--{name.replace('_', '-')} (SANDFLEET_{name.upper()}): {text}", file=sys.stderr)
        sys.exit(2)


async def _run_until_signalled(service: Service, settings: Settings) -> None:
    def stop() -> None:
        serving.cancel()

    stopping = Stopping(stop)
    serving = asyncio.create_task(_serve(service, settings, stopping))
    stopping.handle_signals()
    with contextlib.suppress(asyncio.CancelledError):
        await serving


async def _serve(service: Service, settings: Settings, stopping: Stopping) -> None:
    async with contextlib.AsyncExitStack() as stack:
        hub, user_agent = None, f"sandfleet-{service.name}"
        if isinstance(settings, KubeSettings):
            hub = await Kube.connect(settings.kubeconfig, settings.context, agent=user_agent, clock=HUB_CLOCK)
        tasks = asyncio.TaskGroup()
        clusters = Clusters(hub, user_agent, tasks)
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

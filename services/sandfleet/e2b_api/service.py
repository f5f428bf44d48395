import asyncio
import contextlib

from aiohttp import web

from sandfleet.client.agent_link import Http
from sandfleet.e2b_api.app import Api
from sandfleet.e2b_api.settings import E2bApiSettings
from sandfleet.kube.resource import SECRETS
from sandfleet.messages import subjects
from sandfleet.resources.api_keys import API_KEYS
from sandfleet.runtime.health import listening
from sandfleet.runtime.http import prepare_for_strangers
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Rule, Service

DRAIN_SECONDS = 5
MAX_LINE_BYTES = 64 << 10
VERBS = ("get", "list", "explain", "release", "extend", "pause", "resume")


async def run(runtime: Runtime[E2bApiSettings]) -> None:
    prepare_for_strangers()
    http = Http()
    runner = web.AppRunner(
        Api(runtime, http).application(),
        access_log=None,
        handler_cancellation=True,
        shutdown_timeout=DRAIN_SECONDS / 2,
        max_line_size=MAX_LINE_BYTES,
    )
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(http.close)
        await stack.enter_async_context(listening(runner, runtime.settings.listen, "the E2B API"))
        await asyncio.Future()


SERVICE = Service(
    name="e2b-api",
    summary="Serves E2B's HTTP API, so that its SDKs can create and manage sandboxes.",
    settings=E2bApiSettings,
    run=run,
    system_rights=(Rule(SECRETS, ("get",), names=(API_KEYS,)),),
    publishes=(
        f"{subjects.SUBMIT}.*",
        f"{subjects.RELEASE}.*",
        *(f"{subjects.API}.{verb}.*" for verb in VERBS),
    ),
    subscribes=(f"{subjects.RESULT}.*.*",),
)

import asyncio

from sandfleet.client import fleet
from sandfleet.console.app import Console
from sandfleet.console.screens import SCREENS
from sandfleet.console.sessions import Sessions
from sandfleet.console.settings import ConsoleSettings
from sandfleet.kube import HUB, Resource
from sandfleet.kube.resource import SECRETS
from sandfleet.messages import subjects
from sandfleet.resources.keys.api_keys import API_KEYS
from sandfleet.resources.keys.generated import CONSOLE_KEY
from sandfleet.runtime.audit import key_directory
from sandfleet.runtime.http.hardening import public_runner
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.telemetry.health import listening

# Feeds never end by themselves, and their pages connect again.
DRAIN_SECONDS = 1
SEARCH_API = "clusterpedia.io", "v1beta1"
VERBS = (
    *("pool-activity", "waiting", "events"),
    *("templates", "builds", "tags", "build-status", "cancel-build", "delete-template"),
    *("get", "list", "pools", "release", "extend", "pause", "resume", "update-network", "denials"),
    *("snapshot", "snapshots", "delete-snapshot", "fork", "report", "batches"),
    *("batch-begun", "batch-stopped"),
)
ADMIN_VERBS = (
    *("pools", "pool-activity", "waiting", "events", "templates"),
    *("get", "list", "release", "report", "batches"),
)


async def run(runtime: Runtime[ConsoleSettings]) -> None:
    settings = runtime.settings
    console = Console(settings, runtime.bus, Sessions(runtime.kube(HUB), settings.system_namespace))
    runtime.spawn(
        key_directory.serve_key_directory(runtime.bus, runtime.kube(HUB), settings.system_namespace)
    )
    runner = public_runner(
        console.application(SCREENS), max_open=settings.max_open, drain_seconds=DRAIN_SECONDS
    )
    async with listening(runner, settings.listen, "the console"):
        await asyncio.Future()


SERVICE = Service(
    name="console",
    summary="Serves the console, in which owners and administrators see and manage the fleet.",
    settings=ConsoleSettings,
    run=run,
    rules=(
        Rule(Resource(*SEARCH_API, "resources"), ("list",)),
        Rule(Resource(*SEARCH_API, "collectionresources"), ("get",)),
    ),
    system_rights=(Rule(SECRETS, ("get",), names=(API_KEYS, CONSOLE_KEY)),),
    publishes=(
        *fleet.PUBLISHES,
        f"{subjects.SUBMIT}.*",
        f"{subjects.RELEASE}.*",
        *(f"{subjects.API}.{verb}.*" for verb in VERBS),
        *(f"{subjects.ADMIN}.{verb}" for verb in ADMIN_VERBS),
    ),
    subscribes=(f"{subjects.RESULT}.*.*", f"{subjects.EVENTS}.>", key_directory.SUBJECT),
)

import contextlib

from nats.aio.msg import Msg

from sandfleet.client.agent_link import Http
from sandfleet.e2b_api.app import Api
from sandfleet.e2b_api.creating import REPLICA
from sandfleet.e2b_api.keys import Keys
from sandfleet.e2b_api.settings import E2bApiSettings
from sandfleet.kube import HUB
from sandfleet.kube.resource import SECRETS
from sandfleet.messages import subjects
from sandfleet.messages.secrets import SECRET_VERBS
from sandfleet.messages.templates import TEMPLATE_VERBS
from sandfleet.messages.verbs import UPLOAD_VERBS
from sandfleet.resources.keys.api_keys import API_KEYS
from sandfleet.runtime.audit import key_directory
from sandfleet.runtime.http.hardening import public_runner
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.sandboxes import availability
from sandfleet.runtime.service import Service
from sandfleet.runtime.telemetry.health import listening

DRAIN_SECONDS = 5
VERBS = (
    "get",
    "list",
    "explain",
    "events",
    "release",
    "extend",
    "retain",
    "pause",
    "resume",
    "update-network",
    "pools",
    "snapshot",
    "snapshots",
    "delete-snapshot",
    "fork",
    *SECRET_VERBS,
    *TEMPLATE_VERBS,
    *UPLOAD_VERBS,
)


async def run(runtime: Runtime[E2bApiSettings]) -> None:
    async def answer_claimer(message: Msg) -> None:
        await runtime.bus.publish_best_effort(message.reply, b"")

    runtime.spawn(
        key_directory.serve_key_directory(runtime.bus, runtime.kube(HUB), runtime.settings.system_namespace)
    )
    http = Http()
    api = Api(runtime.settings, runtime.bus, Keys(runtime.kube(HUB), runtime.settings.system_namespace), http)
    runner = public_runner(api.application(), max_open=runtime.settings.max_open, drain_seconds=DRAIN_SECONDS)
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(
            runtime.bus.subscription(f"{subjects.E2B_REPLICAS}.{REPLICA}", answer_claimer)
        )
        stack.push_async_callback(http.close)
        stack.push_async_callback(api.wait_for_withdrawals)
        await stack.enter_async_context(listening(runner, runtime.settings.listen, "the E2B API"))
        await stack.enter_async_context(runtime.bus.subscription(subjects.ANY_E2B_REPLICA, answer_claimer))
        await availability.report_serving(runtime, lambda: [HUB])


SERVICE = Service(
    name="e2b-api",
    summary="Serves E2B's HTTP API, so that its SDKs can create and manage sandboxes and templates.",
    settings=E2bApiSettings,
    run=run,
    system_rights=(Rule(SECRETS, ("get",), names=(API_KEYS,)),),
    publishes=(
        availability.SUBJECT,
        f"{subjects.SUBMIT}.*",
        f"{subjects.RELEASE}.*",
        *(f"{subjects.API}.{verb}.*" for verb in VERBS),
    ),
    subscribes=(f"{subjects.RESULT}.*.*", f"{subjects.E2B_REPLICAS}.*", key_directory.SUBJECT),
)

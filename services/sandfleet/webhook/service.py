from sandfleet.kube import HUB, Json
from sandfleet.kube.resource import NAMESPACES, VOLUME_CLAIMS, WEBHOOK_CONFIGURATIONS
from sandfleet.resources.installation import webhooks
from sandfleet.resources.names import OFFLOADINGS
from sandfleet.runtime.http.hardening import public_runner
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import race
from sandfleet.runtime.telemetry.health import listening
from sandfleet.webhook.admission import MAX_OPEN, Handler, Request
from sandfleet.webhook.certificates import Certificates
from sandfleet.webhook.configuration import Configuration
from sandfleet.webhook.hub_needs import needs_hub
from sandfleet.webhook.injection import with_proxy
from sandfleet.webhook.namespaces import Namespaces
from sandfleet.webhook.placement import placement
from sandfleet.webhook.settings import WebhookSettings

DRAIN_SECONDS = 4
MAX_LINE_BYTES = 8 << 10


async def run(runtime: Runtime[WebhookSettings]) -> None:
    settings, hub = runtime.settings, runtime.kube(HUB)
    runtime.readiness.stop_requiring_nats()
    gate = runtime.readiness.gate("its certificate to be in the MutatingWebhookConfiguration")
    certificates = Certificates(Configuration(hub, settings), settings.certificate_seconds, gate)
    namespaces = Namespaces(hub, settings.system_namespace)

    async def place(request: Request) -> Json:
        spec, namespace = request.object["spec"], request.namespace
        offloading = await namespaces.offloading_of(namespace)
        is_tied = bool(offloading) and await needs_hub(spec, namespace, hub, settings.virtual_storage_class)
        return placement(spec, offloading, needs_hub=is_tied)

    async def inject(request: Request) -> Json:
        return with_proxy(request.object, settings)

    handler = Handler(
        {
            webhooks.OFFLOADING: namespaces.admit_offloading,
            webhooks.PLACEMENT: place,
            webhooks.SHARD_PROXY: inject,
        }
    )
    runner = public_runner(handler, max_open=MAX_OPEN, drain_seconds=DRAIN_SECONDS, line_bytes=MAX_LINE_BYTES)
    async with listening(runner, settings.listen, "admission reviews", tls=certificates.context):
        await race(certificates.keep(), namespaces.keep_confirming())


SERVICE = Service(
    name="webhook",
    summary="Places the Pods of offloaded namespaces, and adds the shard-proxy to operators' Pods.",
    settings=WebhookSettings,
    run=run,
    rules=(
        Rule(WEBHOOK_CONFIGURATIONS, ("get", "create", "patch"), names=(webhooks.NAME,)),
        Rule(NAMESPACES, ("get", "list", "patch")),
        Rule(OFFLOADINGS, ("get",)),
        Rule(VOLUME_CLAIMS, ("get",)),
    ),
)

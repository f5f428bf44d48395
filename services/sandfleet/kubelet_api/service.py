import ssl

from sandfleet.bounded.http import MAX_HEAD_BYTES
from sandfleet.kube import HUB, Key
from sandfleet.kube.resource import ACCESS_REVIEWS, CONFIG_MAPS, NODES, PODS
from sandfleet.kubelet_api.callers import AUTHORITY_CONFIG_MAP, Callers
from sandfleet.kubelet_api.certificate import NAME, SIGNING_REQUESTS, SignedCertificate
from sandfleet.kubelet_api.copies import Copies
from sandfleet.kubelet_api.handler import Handler
from sandfleet.kubelet_api.nodes import Endpoint, EndpointController, Node
from sandfleet.kubelet_api.settings import KubeletApiSettings
from sandfleet.kubelet_api.tls import ServerTls
from sandfleet.resources.certificates import self_signed
from sandfleet.resources.fleet.offloading import node_name
from sandfleet.resources.keys.secret_access import MEMBER_SECRETS_ROLE
from sandfleet.resources.names import OFFLOADINGS, PEDIA_CLUSTERS
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.http.hardening import public_runner
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.settings import split_address
from sandfleet.runtime.telemetry.health import listening

PROBE_SECONDS = 10
DRAIN_SECONDS = 1


async def run(runtime: Runtime[KubeletApiSettings]) -> None:
    settings, hub = runtime.settings, runtime.kube(HUB)
    nodes = runtime.cache(NODES, Node.read, where=HUB.__eq__)
    members = runtime.connect_members(
        lambda member: nodes.get(Key(HUB, "", node_name(member.name))) is not None, PROBE_SECONDS
    )
    nodes.on_change(lambda old, new: None if old and new else members.review())

    tls = ServerTls(ssl.PROTOCOL_TLS_SERVER)
    callers = Callers(hub, settings, tls, runtime.readiness.gate("the client authority"))
    await callers.read_authority()
    runtime.spawn(callers.follow_authority())
    await _provide_certificate(runtime, tls)

    handler = Handler(settings, runtime.clusters, callers, Copies(runtime.clusters, members, nodes))
    # A command travels in the URL.
    runner = public_runner(
        handler, max_open=settings.max_open, drain_seconds=DRAIN_SECONDS, line_bytes=MAX_HEAD_BYTES
    )
    async with listening(runner, settings.listen, "the hub's API server", tls=tls):
        await _advertise(runtime, nodes)


async def _provide_certificate(runtime: Runtime[KubeletApiSettings], tls: ServerTls) -> None:
    ip = runtime.settings.advertise_ip
    if runtime.settings.serving_certificate == "self-signed":
        tls.use_certificate("".join(self_signed(NAME, [ip])).encode())
        return
    certificate = SignedCertificate(runtime.kube(HUB), ip, tls, runtime.readiness.gate("its certificate"))
    await certificate.obtain()
    runtime.spawn(certificate.keep_renewed())


async def _advertise(runtime: Runtime[KubeletApiSettings], nodes: Cache[Node]) -> None:
    settings = runtime.settings
    # Not an InternalIP by default: network plugins route a Node's pod range through that, and some crash.
    address = {"type": settings.address_type, "address": settings.advertise_ip}
    own = Endpoint([address], split_address(settings.listen)[1])
    controller = EndpointController(runtime.kube(HUB), nodes, own)
    loop = runtime.reconciler(
        controller.reconcile, keys=controller.keys, clusters=lambda: [HUB], needs=lambda _: [(nodes, HUB)]
    )
    nodes.on_change(lambda _, new: loop.enqueue(new.key) if new and new.member else None)
    try:
        await runtime.lead(loop.run)
    finally:
        await controller.withdraw()


SERVICE = Service(
    name="kubelet-api",
    summary="Serves kubectl logs, exec, attach and port-forward for Pods that run in members.",
    settings=KubeletApiSettings,
    run=run,
    elected=True,
    reconciles=True,
    caches=(PEDIA_CLUSTERS, NODES),
    secret_roles=(MEMBER_SECRETS_ROLE,),
    rules=(
        *(Rule(resource, ("get",)) for resource in (PEDIA_CLUSTERS, OFFLOADINGS, PODS, NODES)),
        Rule(NODES, ("patch",), "status"),
        Rule(CONFIG_MAPS, ("get",), names=(AUTHORITY_CONFIG_MAP,)),
        Rule(ACCESS_REVIEWS, ("create",)),
        Rule(SIGNING_REQUESTS, ("get", "create")),
    ),
)

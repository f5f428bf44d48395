from sandfleet.kube import HUB, clock
from sandfleet.kube.resource import (
    ENDPOINT_SLICES,
    EVENTS,
    NETWORK_POLICIES,
    NODES,
    PODS,
    SECRETS,
    SERVICE_CIDRS,
    SERVICES,
    VOLUME_CLAIMS,
)
from sandfleet.pod_keeper import network, resolvers
from sandfleet.pod_keeper.canary import wiring as canary_wiring
from sandfleet.pod_keeper.deadlines import Deadlines
from sandfleet.pod_keeper.firewall.boundary import Boundaries
from sandfleet.pod_keeper.firewall.sidecar import Sidecar
from sandfleet.pod_keeper.first_pods import FirstPods
from sandfleet.pod_keeper.keeper import PodKeeper
from sandfleet.pod_keeper.leaving_nodes import LeavingNodes
from sandfleet.pod_keeper.marker import Marker
from sandfleet.pod_keeper.pod_creator import PodCreator
from sandfleet.pod_keeper.pods import Pod
from sandfleet.pod_keeper.settings import PodKeeperSettings
from sandfleet.pod_keeper.status import KeptSandbox
from sandfleet.pod_keeper.warm_pods import WarmPods
from sandfleet.resources.keys import agent_keys
from sandfleet.resources.names import SANDBOX_ID_LABEL, SANDBOX_TEMPLATES, SANDBOXES
from sandfleet.resources.sandboxes.nodes import Node
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.sandboxes import availability, endings
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import race

CLAIMED_MARK_WORKERS = 16


async def run(runtime: Runtime[PodKeeperSettings]) -> None:
    def emit(sandbox: KeptSandbox, kind: str, what: str, reason: str | None) -> None:
        runtime.events.emit(kind, f"{sandbox.key.name} {what}", reason=reason, **sandbox.about())

    settings, kube = runtime.settings, runtime.kube
    sandboxes = runtime.cache(SANDBOXES, KeptSandbox.read)

    def is_of_a_sandbox(pod: Pod) -> bool:
        return sandboxes.get(pod.sandbox_key) is not None

    pods = runtime.cache(PODS, Pod.read, labels=SANDBOX_ID_LABEL, emit_final_state=is_of_a_sandbox)
    nodes = runtime.cache(NODES, Node.read, all_shards=True)
    deadlines = Deadlines(runtime.bus, kube, sandboxes, settings.outage_grace_seconds, emit)
    leaving_nodes = LeavingNodes(nodes, pods)
    warm_pods = WarmPods(sandboxes, pods, leaving_nodes, emit)
    policies = network.NetworkPolicies(settings, kube(HUB), runtime.hosts)
    canary, run_canary = canary_wiring.set_up_canary(runtime, sandboxes, policies)
    keys = agent_keys.AgentKeys(kube(HUB), settings.system_namespace)
    sidecar = Sidecar(settings.agent_image, settings.firewall_authorities)
    boundaries = Boundaries(settings, kube)
    with_firewall = sandboxes.index(lambda each: each.key.cluster if each.firewall else None)
    first_pods = FirstPods(sandboxes.loaded)
    creator = PodCreator(kube, sandboxes, pods, policies, canary, keys, sidecar, first_pods, emit)
    keeper = PodKeeper(
        kube,
        sandboxes,
        pods,
        creator,
        deadlines,
        leaving_nodes,
        warm_pods,
        policies,
        canary,
        boundaries,
        emit,
    )
    marker = Marker(kube, sandboxes, pods)

    loop = runtime.reconciler(
        keeper.reconcile,
        keys=lambda: {*sandboxes.keys(), *pods.keys()},
        workers=settings.workers,
        now=clock.now,
    )
    claimed_marks = runtime.reconciler(
        marker.mark, name="claimed-marks", keys=lambda: marker.keys(locked=True), workers=CLAIMED_MARK_WORKERS
    )
    warm_marks = runtime.reconciler(marker.mark, name="warm-marks", keys=lambda: marker.keys(locked=False))
    for listener in (
        first_pods.on_change,
        marker.on_change,
        deadlines.on_change,
        warm_pods.on_sandbox_change,
        keeper.on_sandbox_change,
    ):
        sandboxes.on_change(listener)
    sandboxes.became_loaded.connect(first_pods.on_loaded)
    pods.on_change(marker.on_change)
    pods.on_change(keeper.on_pod_change)
    runtime.hosts.cache.on_change(policies.on_member_change)
    policies.callers_changed.connect(keeper.check_members)
    nodes.on_change(leaving_nodes.on_node_change)
    for due in (keeper.due, deadlines.due, leaving_nodes.due, warm_pods.due, canary.sandbox_due):
        due.connect(loop.enqueue)
    keeper.due_within.connect(loop.enqueue_within)
    marker.claimed_due.connect(claimed_marks.enqueue)
    marker.warm_due.connect(warm_marks.enqueue)

    def on_new_boundary(cluster: str) -> None:
        for sandbox in with_firewall[cluster]:
            loop.enqueue(sandbox.key)

    async def run_term() -> None:
        deadlines.begin_term()
        first_pods.begin_term()
        try:
            await race(
                run_canary(),
                loop.run(),
                claimed_marks.run(),
                warm_marks.run(),
                policies.follow_callers(),
                boundaries.follow(lambda cluster: with_firewall.count(cluster) > 0, on_new_boundary),
            )
        finally:
            first_pods.end_term()

    # Also on a standby, so that it knows of outages when it takes over.
    async with runtime.bus.subscription(availability.SUBJECT, deadlines.note_report):
        await runtime.lead(run_term)


SERVICE = Service(
    name="pod-keeper",
    summary="Gives each Sandbox its Pod and volumes, reports the Pod's state, pauses and expires it.",
    settings=PodKeeperSettings,
    run=run,
    elected=True,
    sharded_by="namespace",
    serves_hosts=True,
    probes_idle_hosts=False,
    reconciles=True,
    caches=(SANDBOXES, NODES, PODS),
    rules=(
        Rule(SANDBOXES, ("get", "patch", "delete")),
        Rule(SANDBOXES, ("patch",), "status"),
        # Some clusters ask this of whoever sets blockOwnerDeletion.
        Rule(SANDBOXES, ("update",), "finalizers"),
        Rule(SANDBOX_TEMPLATES, ("get",)),
        Rule(PODS, ("get", "create", "patch", "delete")),
        Rule(NODES, ("get",)),
        Rule(EVENTS, ("list",)),
        Rule(VOLUME_CLAIMS, ("get", "create")),
        Rule(NETWORK_POLICIES, ("create",)),
        Rule(NETWORK_POLICIES, ("get", "patch"), names=(network.NAME,)),
        *canary_wiring.RULES,
        Rule(ENDPOINT_SLICES, ("get",), names=(resolvers.API_SERVICE,)),
        Rule(SERVICE_CIDRS, ("get",), names=(resolvers.API_SERVICE,)),
        Rule(SERVICES, ("get",), names=(resolvers.DNS_SERVICE, resolvers.API_SERVICE)),
    ),
    system_rights=(
        Rule(PODS, ("list",)),
        Rule(SECRETS, ("get",), names=(agent_keys.SECRET_NAME,)),
        Rule(SECRETS, ("create",)),
    ),
    publishes=endings.PUBLISHES,
    subscribes=(availability.SUBJECT,),
)

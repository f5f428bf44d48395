import asyncio
from functools import partial
from typing import NoReturn

from sandfleet.kube import HUB, KubeError, Resource
from sandfleet.kube import resource as core
from sandfleet.reflector.controllers.namespaces import NamespaceController
from sandfleet.reflector.controllers.objects import KindController
from sandfleet.reflector.controllers.offloadings import OffloadingController
from sandfleet.reflector.controllers.storage import StorageController
from sandfleet.reflector.controllers.virtual_nodes import VirtualNodeController
from sandfleet.reflector.kinds import KINDS
from sandfleet.reflector.kinds.base import Kind
from sandfleet.reflector.model.kind_spec import settings_for
from sandfleet.reflector.settings import CommonSettings
from sandfleet.reflector.state.reflector_state import ReflectorState
from sandfleet.resources.keys.secret_access import MEMBER_SECRETS_ROLE
from sandfleet.resources.names import OFFLOADINGS, PEDIA_CLUSTERS
from sandfleet.resources.registration.contexts import cluster_id
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import race

RETRY_SECONDS = 0.5

_REFLECTED = tuple(dict.fromkeys(kind.resource for kind in KINDS))
_IN_HUB = (OFFLOADINGS, core.NAMESPACES, core.NODES, core.VOLUMES, core.NETWORK_POLICIES, *_REFLECTED)


def _without_secrets(*resources: Resource) -> tuple[Resource, ...]:
    """The reflector and the watcher may read Secrets only in offloaded namespaces."""
    return tuple(resource for resource in resources if resource != core.SECRETS)


async def run(runtime: Runtime[CommonSettings]) -> None:
    state = ReflectorState(runtime, await _hub_id(runtime), KINDS)
    links, policies = state.links, state.network_policies
    # First, so that the links are up to date when a controller hears of the same change.
    links.offloadings.on_change(links.on_offloading_change)
    links.members.cache.on_change(links.on_member_change)
    links.namespaces.on_change(links.on_namespace_change)
    links.offloadings.on_change(policies.on_offloading_change)
    policies.cache.on_change(policies.on_policy_change)

    controllers = [_kind_controller(state, kind) for kind in KINDS if kind.name in state.kinds]

    namespaces = NamespaceController(state)
    namespaces.in_hub.on_change(namespaces.on_hub_namespace_change)
    links.namespaces.on_change(namespaces.on_namespace_change)
    links.offloadings.on_change(namespaces.on_offloading_change)
    links.changed.connect(namespaces.on_link_change)

    nodes = VirtualNodeController(state)
    links.member_changed.connect(nodes.loop.enqueue)
    links.nodes.on_change(nodes.on_node_change)

    offloadings = OffloadingController(state, namespaces)
    links.offloadings.on_change(offloadings.on_offloading_change)
    links.member_changed.connect(offloadings.on_member_change)
    namespaces.status_changed.connect(offloadings.enqueue_namespace)

    loops = [*(controller.loop for controller in controllers), namespaces.loop, offloadings.loop, nodes.loop]
    if "persistentvolumeclaim" in state.kinds:
        storage = StorageController(state)
        storage.placeholders.on_change(storage.on_placeholder_change)
        links.nodes.on_change(storage.on_node_change)
        loops += [storage.loop, storage.class_loop]

    async def resync() -> NoReturn:
        while True:
            await asyncio.sleep(runtime.settings.resync_seconds)
            for controller in controllers:
                controller.forget()
            for loop in loops:
                loop.enqueue_all()

    async def run_term() -> None:
        try:
            await race(*(loop.run() for loop in loops), resync())
        finally:
            for controller in controllers:
                controller.forget()
            namespaces.forget()
            nodes.forget()
            state.notices.clear()

    await runtime.lead(run_term)


def _kind_controller(state: ReflectorState, kind: Kind) -> KindController:
    controller = KindController(state, kind)
    state.caches[kind.sources].on_change(controller.on_source_change)
    state.caches[kind.copies].on_change(controller.on_copy_change)
    state.links.changed.connect(controller.on_link_change)
    if kind.has_fallback or kind.is_for_one_member:
        state.links.nodes.on_change(controller.on_node_change)
    if kind.obeys_network_policies:
        state.network_policies.changed.connect(controller.on_network_policy_change)
    for collection, trigger in kind.triggers(state):
        state.caches[collection].on_change(partial(controller.on_related_change, trigger))
    return controller


async def _hub_id(runtime: Runtime[CommonSettings]) -> str:
    gate = runtime.readiness.gate("the hub's id")
    while True:
        try:
            hub_id = runtime.settings.hub_id or await cluster_id(runtime.kube(HUB))
        except KubeError as error:
            gate.close(error)
            await asyncio.sleep(RETRY_SECONDS)
        else:
            gate.open()
            return hub_id


SERVICE = Service(
    name="reflector",
    summary="Mirrors namespaces into member clusters, runs their pods there, and brings status back.",
    settings=settings_for(KINDS),
    run=run,
    elected=True,
    sharded_by="namespace",
    reconciles=True,
    caches=(PEDIA_CLUSTERS, *_IN_HUB),
    watcher_needs=_without_secrets(*_IN_HUB),
    secret_verbs=("get",),
    secret_roles=(MEMBER_SECRETS_ROLE,),
    rules=(
        *(
            Rule(resource, ("get",))
            for resource in _without_secrets(PEDIA_CLUSTERS, core.NAMESPACES, *_REFLECTED)
        ),
        Rule(OFFLOADINGS, ("get", "patch")),
        Rule(core.NETWORK_POLICIES, ("list",)),
        Rule(core.NODES, ("get", "create", "patch", "delete")),
        Rule(core.PODS, ("patch", "delete")),
        *(Rule(resource, ("patch",), "status") for resource in (OFFLOADINGS, core.NODES, core.PODS)),
        Rule(core.LEASES, ("create", "patch")),
        Rule(core.EVENTS, ("create", "patch", "delete")),
        Rule(core.SERVICE_ACCOUNTS, ("create",), "token"),
        Rule(core.VOLUME_CLAIMS, ("patch",)),
        Rule(core.VOLUMES, ("get", "create", "delete")),
        Rule(core.STORAGE_CLASSES, ("get", "create")),
    ),
)

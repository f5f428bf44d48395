import asyncio
from functools import partial
from typing import NoReturn

from sandfleet.kube import HUB, Key, KubeError, Resource
from sandfleet.kube import resource as core
from sandfleet.reflector.controllers.namespaces import NamespaceController
from sandfleet.reflector.controllers.objects import KindController
from sandfleet.reflector.controllers.offloadings import OffloadingController
from sandfleet.reflector.controllers.storage import StorageController
from sandfleet.reflector.controllers.virtual_nodes import VirtualNodeController
from sandfleet.reflector.kinds import KINDS
from sandfleet.reflector.kinds.base import Kind
from sandfleet.reflector.model.capacity import RealNode, Usage
from sandfleet.reflector.model.items import Collection, Item, Reader
from sandfleet.reflector.model.kind_spec import KindSpec, settings_for
from sandfleet.reflector.model.pod_security import HubNamespace
from sandfleet.reflector.settings import CommonSettings
from sandfleet.reflector.state.links import NAMESPACE, NODE, Links
from sandfleet.reflector.state.network_policies import NetworkPolicies, NetworkPolicy
from sandfleet.reflector.state.notices import Notices
from sandfleet.reflector.state.reflector_state import ReflectorState
from sandfleet.resources.fleet.offloading import NAME, ORIGIN_LABEL, Offloading
from sandfleet.resources.keys.secret_access import MEMBER_SECRETS_ROLE, NamespacedSecrets
from sandfleet.resources.names import OFFLOADINGS, PEDIA_CLUSTERS
from sandfleet.resources.registration.contexts import cluster_id
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.caching.cache_set import CacheIn
from sandfleet.runtime.controller.reconciler import Reconciler
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import race

RETRY_SECONDS = 0.5
WORKERS = 8
STORAGE_CLASS_CHECK_SECONDS = 60

_REFLECTED = tuple(dict.fromkeys(kind.resource for kind in KINDS))
_IN_HUB = (OFFLOADINGS, core.NAMESPACES, core.NODES, core.VOLUMES, core.NETWORK_POLICIES, *_REFLECTED)


def _without_secrets(*resources: Resource) -> tuple[Resource, ...]:
    """The reflector and the watcher may read Secrets only in offloaded namespaces."""
    return tuple(resource for resource in resources if resource != core.SECRETS)


async def run(runtime: Runtime[CommonSettings]) -> None:
    state = _state(runtime, await _hub_id(runtime))
    links = state.links
    controllers, loops = [], []
    for kind in KINDS:
        if kind.name in state.kinds:
            controller, loop = _kind_controller(runtime, state, kind)
            controllers.append(controller)
            loops.append(loop)

    hub_namespaces = runtime.cache(
        core.NAMESPACES, HubNamespace.read, where=lambda cluster: cluster == HUB and bool(links.in_use())
    )
    namespaces = NamespaceController(state, hub_namespaces)
    namespace_loop = runtime.reconciler(
        namespaces.reconcile,
        name=NAMESPACE,
        keys=namespaces.keys,
        workers=WORKERS,
        clusters=links.in_use,
        needs=lambda member: [*links.needs(member), (hub_namespaces, HUB)],
    )
    hub_namespaces.on_change(namespaces.on_hub_namespace_change)
    links.namespace_changed.connect(namespaces.on_namespace_change)
    links.offloading_changed.connect(namespaces.on_offloading_change)
    links.changed.connect(namespaces.on_link_change)
    namespaces.due.connect(namespace_loop.enqueue)

    def tracks_capacity(cluster: str) -> bool:
        return cluster != HUB and runtime.owns("")

    real = runtime.cache(core.NODES, RealNode.read, where=tracks_capacity)
    usage = runtime.cache(
        core.PODS, partial(Usage.read, state.hub_id), where=tracks_capacity, all_shards=True
    )
    nodes = VirtualNodeController(state, real, usage)
    node_loop = runtime.reconciler(
        nodes.reconcile,
        name=NODE,
        keys=nodes.keys,
        workers=WORKERS,
        clusters=lambda: [HUB],
        needs=lambda _: [*links.needs(), (links.nodes, HUB)],
        while_stale=nodes.while_stale,
    )
    links.member_changed.connect(node_loop.enqueue)
    links.offloading_changed.connect(nodes.on_offloading_change)
    links.nodes.on_change(nodes.on_node_change)
    nodes.due.connect(node_loop.enqueue)

    offloadings = OffloadingController(state, namespaces, hub_namespaces)
    offloading_loop = runtime.reconciler(
        offloadings.reconcile,
        name="offloading",
        keys=links.offloadings.keys,
        workers=WORKERS,
        clusters=lambda: [HUB],
        needs=lambda _: links.needs(),
    )
    links.offloading_changed.connect(lambda _, new: offloading_loop.enqueue(new.key) if new else None)
    hub_namespaces.on_change(
        lambda _, new: offloading_loop.enqueue(Key(HUB, new.key.name, NAME)) if new else None
    )
    links.member_changed.connect(lambda _: offloading_loop.enqueue_all())
    namespaces.status_changed.connect(lambda namespace: offloading_loop.enqueue(Key(HUB, namespace, NAME)))

    loops += [namespace_loop, offloading_loop, node_loop]
    if "persistentvolumeclaim" in state.kinds:
        loops += _storage_loops(runtime, state)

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


def _state(runtime: Runtime[CommonSettings], hub_id: str) -> ReflectorState:
    settings = runtime.settings
    read_offloading = partial(Offloading.read, system_namespace=settings.system_namespace)
    links: Links = Links(
        hub_id,
        offloadings=runtime.cache(OFFLOADINGS, read_offloading, where=HUB.__eq__, all_shards=True),
        members=runtime.connect_members(lambda member: links.is_in_use(member), settings.probe_seconds),
        namespaces=runtime.cache(core.NAMESPACES, Reader(hub_id, core.NAMESPACES), where=HUB.__ne__),
        nodes=_ours_in_hub(runtime, hub_id, core.NODES),
        owns=runtime.owns,
    )
    links.offloadings.on_change(links.on_offloading_change)
    links.members.cache.on_change(links.on_member_change)
    links.namespaces.on_change(links.on_namespace_change)
    links.mirror_gained.connect(lambda: runtime.caches.reload(members_only=True))

    policy_cache = runtime.cache(
        core.NETWORK_POLICIES, NetworkPolicy.read, where=lambda cluster: cluster == HUB and links.is_held(HUB)
    )
    policies = NetworkPolicies(runtime.kube(HUB), policy_cache, links)
    policy_cache.on_change(policies.on_policy_change)
    links.offloading_changed.connect(policies.on_offloading_change)

    kinds: dict[str, KindSpec] = {kind.name: kind for kind in KINDS if settings.workers_of(kind.name)}
    read = [(kind, each) for kind in kinds.values() for each in kind.reads(settings, kinds.values())]
    for_fallback = {each for kind, each in read if kind.has_fallback}
    caches = {
        collection: _kind_cache(runtime, links, collection, has_fallback=collection in for_fallback)
        for collection in {each for _, each in read}
    }
    notices = Notices(runtime.events, runtime.recorder)
    return ReflectorState(
        settings, hub_id, kinds, runtime.clusters, lambda: runtime.leading, notices, links, policies, caches
    )


def _ours_in_hub(runtime: Runtime[CommonSettings], hub_id: str, resource: Resource) -> Cache[Item]:
    labels = f"{ORIGIN_LABEL}={hub_id}"
    return runtime.cache(resource, Reader(hub_id, resource), labels=labels, where=HUB.__eq__)


def _kind_cache(
    runtime: Runtime[CommonSettings], links: Links, collection: Collection, *, has_fallback: bool
) -> Cache[Item]:
    hub_id, resource = links.hub_id, collection.resource
    reader = Reader(hub_id, resource)
    if source_of := next((kind for kind in KINDS if kind.sources == collection), None):
        reader = Reader(hub_id, resource, source_of.is_source, source_of.node_of)
    elif user := next((kind for kind in KINDS if kind.copies == collection and kind.uses_others), None):
        reader = Reader(hub_id, resource, references_of=user.references_of)
    is_for_copies = collection.in_hub and any(kind.copies == collection for kind in KINDS)
    secrets = None
    if collection == Collection(core.SECRETS, in_hub=True):
        secrets = NamespacedSecrets(
            runtime.kube(HUB), runtime.service.name, runtime.settings.system_namespace
        )

    def is_needed(cluster: str) -> bool:
        """So that nothing is watched until somebody uses the reflector."""
        if (cluster == HUB) != collection.in_hub or not links.is_served(collection, cluster):
            return False
        return bool(links.in_use()) if has_fallback else links.is_held(cluster)

    return runtime.cache(
        resource,
        reader,
        labels=f"{ORIGIN_LABEL}={hub_id}" if is_for_copies else "",
        where=is_needed,
        owns_in_member=links.owns_mirror,
        get_from_server=(lambda key: secrets.get(key.namespace, key.name)) if secrets else None,
    )


def _kind_controller(
    runtime: Runtime[CommonSettings], state: ReflectorState, kind: Kind
) -> tuple[KindController, Reconciler]:
    controller = KindController(state, kind, is_running=lambda: loop.is_running)
    loop: Reconciler = runtime.reconciler(
        controller.reconcile,
        name=kind.name,
        keys=controller.keys,
        workers=state.settings.workers_of(kind.name),
        clusters=controller.clusters,
        needs=partial(state.needs, kind),
        while_stale=controller.while_stale,
    )
    controller.due.connect(loop.enqueue)
    state.caches[kind.sources].on_change(controller.on_source_change)
    state.caches[kind.copies].on_change(controller.on_copy_change)
    state.links.changed.connect(controller.on_link_change)
    state.links.routing_changed.connect(loop.enqueue_all)
    if kind.has_fallback or kind.is_for_one_member:
        state.links.nodes.on_change(controller.on_node_change)
    if kind.obeys_network_policies:
        state.network_policies.changed.connect(controller.on_network_policy_change)
    for collection, trigger in kind.triggers(state):
        state.caches[collection].on_change(partial(controller.on_related_change, trigger))
    return controller, loop


def _storage_loops(runtime: Runtime[CommonSettings], state: ReflectorState) -> list[Reconciler]:
    def needs(_: str) -> list[CacheIn]:
        return [(placeholders, HUB), *state.links.needs()]

    placeholders = _ours_in_hub(runtime, state.hub_id, core.VOLUMES)
    storage = StorageController(state, placeholders)
    loop = runtime.reconciler(
        storage.reconcile, name=storage.name, keys=storage.keys, clusters=lambda: [HUB], needs=needs
    )
    class_loop = runtime.every(
        STORAGE_CLASS_CHECK_SECONDS, storage.keep_class, name="storage-class", needs=needs
    )
    placeholders.on_change(lambda _, new: loop.enqueue(new.key) if new and new.origin else None)
    state.links.nodes.on_change(lambda old, _: None if old else class_loop.enqueue_all())
    return [loop, class_loop]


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
        Rule(core.NAMESPACES, ("patch",)),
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

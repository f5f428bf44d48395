import asyncio
from typing import NoReturn

from sandfleet.kube import HUB, KubeError, Resource
from sandfleet.kube import resource as core
from sandfleet.reflector.engine import Engine
from sandfleet.reflector.kinds import KINDS
from sandfleet.reflector.namespaces import RemoteNamespaces
from sandfleet.reflector.offloadings import Offloadings
from sandfleet.reflector.settings import CommonSettings, settings_for
from sandfleet.reflector.storage import Storage
from sandfleet.reflector.view import View
from sandfleet.reflector.virtual_nodes import VirtualNodes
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
    """It and the watcher get those in offloaded namespaces alone."""
    return tuple(resource for resource in resources if resource != core.SECRETS)


async def run(runtime: Runtime[CommonSettings]) -> None:
    view = View(runtime, await _hub_id(runtime), KINDS)
    engines = [Engine(view, kind) for kind in view.kinds.values()]
    namespaces, nodes = RemoteNamespaces(view), VirtualNodes(view)
    offloadings = Offloadings(view, namespaces)
    namespaces.status_changed.connect(offloadings.look_at)
    loops = [*(engine.loop for engine in engines), namespaces.loop, offloadings.loop, nodes.loop]
    if "persistentvolumeclaim" in view.kinds:
        storage = Storage(view)
        loops += [storage.loop, storage.class_loop]

    async def resync() -> NoReturn:
        while True:
            await asyncio.sleep(runtime.settings.resync_seconds)
            for engine in engines:
                engine.forget()
            for loop in loops:
                loop.enqueue_all()

    async def run_term() -> None:
        try:
            await race(*(loop.run() for loop in loops), resync())
        finally:
            for engine in engines:
                engine.forget()
            namespaces.forget()
            nodes.forget()
            view.notices.clear()

    await runtime.lead(run_term)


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

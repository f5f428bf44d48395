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
from sandfleet.runtime.controller.duties import Duties, Duty
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Rule, Service
from sandfleet.runtime.tasks import race

RETRY_SECONDS = 0.5

_REFLECTED = tuple(dict.fromkeys(kind.resource for kind in KINDS))
_IN_HUB = (OFFLOADINGS, core.NAMESPACES, core.NODES, core.VOLUMES, core.NETWORK_POLICIES, *_REFLECTED)


def _without_secrets(*resources: Resource) -> tuple[Resource, ...]:
    """It and the watcher get those in offloaded namespaces alone."""
    return tuple(resource for resource in resources if resource != core.SECRETS)


class Reflector:
    def __init__(self, runtime: Runtime[CommonSettings], hub_id: str) -> None:
        self._view = view = View(runtime, hub_id, KINDS)
        self._engines = [Engine(view, kind) for kind in view.kinds.values()]
        self._namespaces, self._nodes = RemoteNamespaces(view), VirtualNodes(view)
        duties: list[Duty] = [
            *self._engines,
            self._namespaces,
            Offloadings(view, self._namespaces),
            self._nodes,
        ]
        if "persistentvolumeclaim" in view.kinds:
            duties.append(Storage(view))
        self._duties = Duties(runtime, duties)
        runtime.spawn(view.links.members.run())

    async def run_term(self) -> None:
        try:
            self._set_running(True)
            await race(self._duties.run(), self._view.notices.recorder.run(), self._resync())
        finally:
            self._set_running(False)
            for part in (self._namespaces, self._nodes):
                part.forget()
            self._view.notices.clear()

    def _set_running(self, is_running: bool) -> None:
        for engine in self._engines:
            engine.is_running = is_running
            engine.forget()

    async def _resync(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._view.settings.resync_seconds)
            for engine in self._engines:
                engine.forget()
            self._duties.enqueue_all()


async def _hub_id(runtime: Runtime[CommonSettings]) -> str:
    while True:
        try:
            return runtime.settings.hub_id or await cluster_id(runtime.kube(HUB))
        except KubeError as error:
            runtime.waiting_for["id"] = f"the hub's id: {error}"
            await asyncio.sleep(RETRY_SECONDS)


async def run(runtime: Runtime[CommonSettings]) -> None:
    runtime.waiting_for["id"] = "the hub's id"
    reflector = Reflector(runtime, await _hub_id(runtime))
    del runtime.waiting_for["id"]
    await runtime.lead(reflector.run_term)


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

import asyncio
import ssl
from typing import NoReturn

import structlog

from sandfleet.connector_server.members import Members
from sandfleet.connector_server.server import Server
from sandfleet.connector_server.settings import ServerSettings
from sandfleet.connector_server.telemetry import show_links
from sandfleet.kube import HUB, Kube, KubeError
from sandfleet.kube.resource import SECRETS
from sandfleet.link.sockets import keep_freed_memory
from sandfleet.messages import subjects
from sandfleet.resources.fleet.connections import name_problem
from sandfleet.resources.fleet.connector import SERVER_SECRET, Credential, Enrolment
from sandfleet.resources.fleet.members import Member
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.runtime.http.hardening import raise_open_files_limit
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.tasks import wait_for_event
from sandfleet.runtime.telemetry.readiness import Gate

SECRET_SECONDS = 5
MEMBERS_SECONDS = 5
RETRY_SECONDS = 0.5
_METADATA = "application/json;g=meta.k8s.io;v=v1;as=PartialObjectMetadataList"

log = structlog.get_logger()


class _Progress:
    """How the reading of one thing goes. A problem holds the start up, and later is only logged."""

    def __init__(self, gate: Gate, loaded: asyncio.Event, warning: str, **about: str) -> None:
        self._gate = gate
        self._loaded = loaded
        self._warning = warning
        self._about = about
        self._problem: str | None = None

    def report(self, problem: str | None) -> None:
        if not problem:
            self._gate.open()
            self._loaded.set()
        elif not self._loaded.is_set():
            self._gate.close(problem)
        elif problem != self._problem:
            log.warning(self._warning, **self._about, why=problem)
        self._problem = problem


async def run(runtime: Runtime[ServerSettings]) -> None:
    raise_open_files_limit()
    keep_freed_memory()
    settings = runtime.settings
    members = Members(settings.max_links_per_member)
    has_members, has_credential = asyncio.Event(), asyncio.Event()
    changed = asyncio.Event()

    def note_change(old: Member | None, new: Member | None) -> None:
        if not (old and new) or (old.uid, old.annotations) != (new.uid, new.annotations):
            changed.set()

    # It only hastens the next list, so the server does without it.
    runtime.cache(PEDIA_CLUSTERS, Member.read, optional=True).on_change(note_change)
    runtime.spawn(_follow_members(runtime, members, has_members, changed))
    runtime.spawn(_follow_secret(runtime, members, has_credential))
    runtime.spawn(show_links(members, runtime.events, settings.instance))
    await has_members.wait()
    await has_credential.wait()
    server = Server(settings, runtime.bus, members)
    runtime.readiness.stop_requiring_nats()
    runtime.spawn(_become_unready(runtime))
    with runtime.stopping.deferred():
        await server.run(runtime.stopping.asked, runtime.stopping.handing_over)
    await asyncio.Future()  # The stop cancels this.


async def _follow_members(
    runtime: Runtime[ServerSettings], members: Members, loaded: asyncio.Event, changed: asyncio.Event
) -> NoReturn:
    """From the API server, so that a revocation arrives even without NATS or the watcher."""
    progress = _Progress(runtime.readiness.gate("the PediaClusters"), loaded, "keeping the former members")
    while True:
        changed.clear()
        problem = None
        try:
            members.enrol(await _enrolments(runtime.kube(HUB)))
        except KubeError as error:
            problem = str(error)
        progress.report(problem)
        await wait_for_event(changed, RETRY_SECONDS if problem else MEMBERS_SECONDS)


async def _enrolments(hub: Kube) -> dict[str, tuple[str, Enrolment]]:
    """A member that is leaving counts until its PediaCluster is gone, since its cleanup needs the link."""
    listed = await hub.call("GET", PEDIA_CLUSTERS.path(""), accept=_METADATA)
    clusters = [Member.read(HUB, each) for each in listed.get("items") or ()]
    return {
        member.name: (member.uid, enrolment)
        for member in clusters
        if not name_problem(member.name) and (enrolment := Enrolment.read(member.annotations))
    }


async def _follow_secret(
    runtime: Runtime[ServerSettings], members: Members, loaded: asyncio.Event
) -> NoReturn:
    namespace = runtime.settings.system_namespace
    gate = runtime.readiness.gate(f"the Secret {SERVER_SECRET} in {namespace}")
    progress = _Progress(gate, loaded, "keeping the former certificate", secret=SERVER_SECRET)
    while True:
        problem = None
        try:
            if secret := await runtime.kube(HUB).get(SECRETS, namespace, SERVER_SECRET):
                members.present(Credential.in_secret(secret))
            else:
                problem = "there is none, and `sandfleet install --secrets` makes it"
        except KubeError as error:
            problem = str(error)
        except (ssl.SSLError, ValueError):
            problem = "its tls.crt and tls.key must be PEM, unencrypted, and belong together"
        progress.report(problem)
        await asyncio.sleep(SECRET_SECONDS if loaded.is_set() else RETRY_SECONDS)


async def _become_unready(runtime: Runtime[ServerSettings]) -> None:
    await runtime.stopping.asked.wait()
    runtime.readiness.gate("its last streams to end, since it is stopping")


SERVICE = Service(
    name="connector-server",
    summary="Takes the links of members' connectors, and carries the hub's calls over them.",
    settings=ServerSettings,
    run=run,
    rules=(Rule(PEDIA_CLUSTERS, ("get", "list")),),
    system_rights=(Rule(SECRETS, ("get",), names=(SERVER_SECRET,)),),
    caches=(PEDIA_CLUSTERS,),
    publishes=(subjects.LINKS,),
    subscribes=(subjects.LINKS,),
)

import asyncio
import ssl
from typing import NoReturn

import structlog

from sandfleet.connector_server.members import Members
from sandfleet.connector_server.server import Server
from sandfleet.connector_server.settings import ServerSettings
from sandfleet.connector_server.telemetry import show_links
from sandfleet.kube import HUB, KubeError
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

SECRET_SECONDS = 5
RETRY_SECONDS = 0.5

log = structlog.get_logger()


async def run(runtime: Runtime[ServerSettings]) -> None:
    raise_open_files_limit()
    keep_freed_memory()
    settings = runtime.settings
    members, has_credential = Members(settings.max_links_per_member), asyncio.Event()
    gate = runtime.readiness.gate("the PediaClusters")
    # Optional, since without NATS or the watcher it still carries traffic for every member that it knows.
    clusters = runtime.cache(PEDIA_CLUSTERS, Member.read, optional=True)
    changed = asyncio.Event()
    clusters.on_change(lambda *_: changed.set())

    def enrol() -> None:
        members.enrol(_enrolments(clusters.values()))

    async def follow_members() -> NoReturn:
        while True:
            await changed.wait()
            changed.clear()
            enrol()

    runtime.spawn(_follow_secret(runtime, members, has_credential))
    await runtime.wait_until(lambda: clusters.loaded(HUB))
    enrol()
    runtime.spawn(follow_members())
    runtime.spawn(show_links(members, runtime.events, settings.instance))
    gate.open()
    await has_credential.wait()
    server = Server(settings, runtime.bus, members)
    runtime.readiness.stop_requiring_nats()
    runtime.spawn(_become_unready(runtime))
    with runtime.stopping.deferred():
        await server.run(runtime.stopping.asked, runtime.stopping.handing_over)
    await asyncio.Future()  # The stop cancels this.


def _enrolments(clusters: list[Member]) -> dict[str, tuple[str, Enrolment]]:
    """A member that is leaving counts until its PediaCluster is gone, since its cleanup needs the link."""
    return {
        member.name: (member.uid, enrolment)
        for member in clusters
        if not name_problem(member.name) and (enrolment := Enrolment.read(member.annotations))
    }


async def _follow_secret(
    runtime: Runtime[ServerSettings], members: Members, loaded: asyncio.Event
) -> NoReturn:
    namespace, problem = runtime.settings.system_namespace, None
    gate = runtime.readiness.gate(f"the Secret {SERVER_SECRET} in {namespace}")
    while True:
        before, problem = problem, None
        try:
            if secret := await runtime.kube(HUB).get(SECRETS, namespace, SERVER_SECRET):
                members.present(Credential.in_secret(secret))
            else:
                problem = "there is none, and `sandfleet install --secrets` makes it"
        except KubeError as error:
            problem = str(error)
        except (ssl.SSLError, ValueError):
            problem = "its tls.crt and tls.key must be PEM, unencrypted, and belong together"
        if not problem:
            gate.open()
            loaded.set()
        elif not loaded.is_set():
            gate.close(problem)
        elif problem != before:
            log.warning("keeping the former certificate", secret=SERVER_SECRET, why=problem)
        await asyncio.sleep(SECRET_SECONDS if loaded.is_set() else RETRY_SECONDS)


async def _become_unready(runtime: Runtime[ServerSettings]) -> None:
    await runtime.stopping.asked.wait()
    runtime.readiness.gate("its last streams to end, since it is stopping")


SERVICE = Service(
    name="connector-server",
    summary="Takes the links of members' connectors, and carries the hub's calls over them.",
    settings=ServerSettings,
    run=run,
    rules=(Rule(PEDIA_CLUSTERS, ("get",)),),
    system_rights=(Rule(SECRETS, ("get",), names=(SERVER_SECRET,)),),
    caches=(PEDIA_CLUSTERS,),
    publishes=(subjects.LINKS,),
    subscribes=(subjects.LINKS,),
)

from sandfleet.connector_server.settings import ServerSettings
from sandfleet.kube.resource import SECRETS
from sandfleet.messages import subjects
from sandfleet.resources.fleet.connector import SERVER_SECRET
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.runtime.rbac import Rule
from sandfleet.runtime.runtime import Runtime
from sandfleet.runtime.service import Service
from sandfleet.runtime.telemetry.health import StartError


async def run(runtime: Runtime[ServerSettings]) -> None:
    raise StartError("it takes no links yet")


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

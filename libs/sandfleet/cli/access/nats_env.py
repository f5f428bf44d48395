"""`sandfleet nats-env`, and the variables with which a user reaches NATS."""

import os
import shlex
from typing import Annotated

import typer

from sandfleet.bus.security import CA_DATA_VARIABLE
from sandfleet.cli.shared.hub import SystemNamespace, hub_command
from sandfleet.kube import Kube
from sandfleet.kube.resource import SERVICES
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.keys.generated import NATS_SERVICE, NATS_USERS, read_secret
from sandfleet.resources.names import SYSTEM_NAMESPACE
from sandfleet.runtime.nats_accounts import ADMIN_USER

# On the bundled server's Service: the Secret whose ca.crt vouches for it.
CA_SECRET_ANNOTATION = "sandfleet.io/ca-secret"

app = typer.Typer()


@app.command("nats-env")
@hub_command
async def nats_env(
    hub: Kube,
    address: Annotated[str, typer.Option(help="Where you reach NATS, as HOST:PORT.")] = "127.0.0.1:4222",
    system_namespace: SystemNamespace = SYSTEM_NAMESPACE,
) -> None:
    """Print the variables with which an administrator connects to the chart's NATS."""
    ca = await bundled_ca(hub, system_namespace)
    password = (await read_secret(hub, system_namespace, NATS_USERS)).get(ADMIN_USER)
    if not ca or not password:
        message = (
            f"the chart has put no NATS server into {system_namespace}: "
            "give Sandfleet's --system-namespace, or set NATS_URL to your own servers"
        )
        raise SandfleetError(Code.NOT_FOUND, message)
    typer.echo(exports(f"tls://{ADMIN_USER}:{password}@{address}", ca))


async def bundled_ca(hub: Kube, namespace: str) -> str | None:
    """Returns the bundled NATS server's authority in PEM, or None without a bundled server."""
    service = await hub.get(SERVICES, namespace, NATS_SERVICE)
    secret = service and service["metadata"].get("annotations", {}).get(CA_SECRET_ANNOTATION)
    return (await read_secret(hub, namespace, secret)).get("ca.crt") if secret else None


def exports(url: str, ca: str | None, **more: str) -> str:
    # Ours would win over NATS_URL.
    variables = {"SANDFLEET_NATS_URL" if os.environ.get("SANDFLEET_NATS_URL") else "NATS_URL": url, **more}
    if ca:
        variables[CA_DATA_VARIABLE] = ca
    return "\n".join(f"export {name}={shlex.quote(value)}" for name, value in variables.items())

"""The part of `sandfleet clusters` that is about connectors: their options, manifests and credentials."""

from contextlib import suppress
from typing import Annotated

import orjson
import typer
import yaml

from sandfleet.cli.shared.hub import HubContext, Kubeconfig, SystemNamespace, with_hub
from sandfleet.cli.shared.options import duration_option
from sandfleet.cli.shared.output import fail
from sandfleet.kube import Json, Kube, KubeError
from sandfleet.resources.names import SYSTEM_NAMESPACE
from sandfleet.resources.registration import (
    Registered,
    RegistrationError,
    Request,
    connect,
    connector_credentials,
    server_certificate,
    wait_for_conditions,
)
from sandfleet.resources.registration.connector_objects import Connector
from sandfleet.resources.registration.contexts import cluster_id

app = typer.Typer()

# An image may have to be pulled, and a kubelet takes up to about 90 s to pass a changed Secret on.
LINK_TIMEOUT_SECONDS = 180
# Enough for idle links. One that carries a long command may stay for an hour.
CLOSING_SECONDS = 30

MemberName = Annotated[str, typer.Argument(help="The member's name in the hub.")]


HubAddress = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="Install a connector in the member, which dials the hub at this address. "
        "A repeat keeps the connector and its options.",
    ),
]
NoConnector = Annotated[
    bool,
    typer.Option("--no-connector", help="Remove its connector, and dial it directly."),
]
DirectApi = Annotated[
    bool | None,
    typer.Option(
        help="Dial its API server directly, so that the connector carries only sandboxes' traffic.",
    ),
]
Image = Annotated[
    str | None,
    typer.Option(
        metavar="IMAGE", help="The connector's image. By default, or if empty, the connector-server's."
    ),
]
PullSecret = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", help=f"A Secret in the member's {SYSTEM_NAMESPACE} with which to pull that."
    ),
]
ProxyAddress = Annotated[
    str | None,
    typer.Option(
        metavar="HOST:PORT",
        help="The connector-server as the hub's services reach it. By default the chart's.",
    ),
]
PrintManifest = Annotated[
    bool,
    typer.Option(
        "--print-manifest",
        help="In place of --context: print the member's objects, for somebody else to apply.",
    ),
]


@app.command("rotate-connector")
def rotate(
    name: MemberName,
    context: Annotated[str | None, typer.Option(help="The member's context in your kubeconfig.")] = None,
    print_manifest: PrintManifest = False,
    timeout: Annotated[
        float, duration_option("How long to wait until a link uses it; 0 does not wait.")
    ] = LINK_TIMEOUT_SECONDS,
    kubeconfig: Kubeconfig = None,
    hub_context: HubContext = None,
    system_namespace: SystemNamespace = SYSTEM_NAMESPACE,
) -> None:
    """Give a member's connector a new credential. The old one works until no link uses it."""
    if print_manifest == (context is not None):
        fail("give either the member's --context, or --print-manifest")

    async def rotate_and_wait(hub: Kube) -> None:
        rotated = await connector_credentials.rotate(
            hub, name, context=context, kubeconfig=kubeconfig, system_namespace=system_namespace
        )
        if rotated.secret:
            print_objects([rotated.secret], name, "--server-side --force-conflicts")
            typer.echo("The hub drops the old credential once the connector uses this one.", err=True)
            return
        typer.echo(f"{name} has a new credential.")
        if timeout:
            await _wait_for_rotation(hub, name, rotated.fingerprint, timeout)

    with_hub(rotate_and_wait, kubeconfig, hub_context)


@app.command("revoke-connector")
def revoke(name: MemberName, kubeconfig: Kubeconfig = None, hub_context: HubContext = None) -> None:
    """Refuse every credential of a member's connector, and close its links."""
    with_hub(lambda hub: connector_credentials.revoke(hub, name), kubeconfig, hub_context)
    typer.echo(f"The connector of {name} is revoked, so the hub no longer reaches its sandboxes.")
    typer.echo("To give it a new credential, repeat your `sandfleet clusters add`.")


@app.command("rotate-connector-server")
def rotate_server(
    finish: Annotated[
        bool, typer.Option("--finish", help="Switch to it, once every connector has been rotated.")
    ] = False,
    kubeconfig: Kubeconfig = None,
    hub_context: HubContext = None,
    system_namespace: SystemNamespace = SYSTEM_NAMESPACE,
) -> None:
    """Make the connector-server's next certificate, which connectors trust from their next rotation."""
    if finish:
        with_hub(
            lambda hub: server_certificate.switch_to_next(hub, system_namespace), kubeconfig, hub_context
        )
        typer.echo("The connector-server now has its new certificate.")
        typer.echo("Each connector also trusts the old one until you rotate it again.")
        return
    unaware = with_hub(
        lambda hub: server_certificate.prepare_next(hub, system_namespace), kubeconfig, hub_context
    )
    typer.echo("The connector-server's next certificate is ready. What is left to do:")
    for name in unaware:
        typer.echo(f"  sandfleet clusters rotate-connector {name} --context CONTEXT")
    typer.echo("  sandfleet clusters rotate-connector-server --finish")


def print_objects(objects: list[Json], name: str, apply_flags: str) -> None:
    typer.echo(f"# For the cluster {name} alone:  kubectl apply {apply_flags} -f FILE")
    typer.echo("# This file holds private keys. Delete it afterwards.")
    # Through JSON, since shared parts would come out as YAML anchors.
    typer.echo(yaml.safe_dump_all(orjson.loads(orjson.dumps(objects)), sort_keys=False), nl=False)


async def wait_until_linked(hub: Kube, registered: Registered, request: Request, seconds: float) -> None:
    """Fails with what the member says of the connector's Pods, or else with where to look."""
    name, setup = registered.name, registered.connector
    if not setup or not registered.fingerprint:
        return
    typer.echo(f"Waiting for the connector to start and to reach {setup.hub}.")
    if await connector_credentials.wait_for_link(hub, name, registered.fingerprint, seconds):
        return
    await _fail_if_unreported(hub, name)
    connector, cause = Connector(name, await cluster_id(hub)), None
    with suppress(KubeError):
        async with await connect(request.kubeconfig, request.context) as member:
            cause = await connector.why_not_running(member)
    log = f"kubectl -n {SYSTEM_NAMESPACE} logs deployment/{connector.deployment.name}"
    advice = f"its Pods do not run: {cause}" if cause else f"in the member, `{log}` says why"
    raise RegistrationError(
        f"{name} is registered, but after {seconds:g} s its connector has no link; {advice}"
    )


async def _fail_if_unreported(hub: Kube, name: str) -> None:
    """Without cluster-synchro, no link would show even if there were one."""
    await wait_for_conditions(hub, name, ["Validated"], 0)


async def _wait_for_rotation(hub: Kube, name: str, fingerprint: str, seconds: float) -> None:
    typer.echo("Waiting for the kubelet to pass it on, and for a link that uses it.")
    if not await connector_credentials.wait_for_link(hub, name, fingerprint, seconds):
        raise RegistrationError(
            f"after {seconds:g} s no link of {name} uses the new credential, so the old one still works"
        )
    typer.echo("Waiting for the links with the old one to close.")
    if await connector_credentials.wait_until_replaced(hub, name, fingerprint, min(seconds, CLOSING_SECONDS)):
        typer.echo("The old credential no longer works.")
    else:
        typer.echo("The old credential works until its last link closes, which waits for open connections.")
        typer.echo(f"If it may be in the wrong hands:  sandfleet clusters revoke-connector {name}")

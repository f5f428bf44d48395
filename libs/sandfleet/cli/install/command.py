"""`sandfleet run`, `install`, `uninstall` and `nats-config`."""

from typing import Annotated

import typer

from sandfleet.cli.access import tenant_store
from sandfleet.cli.shared.hub import SystemNamespace, hub_command
from sandfleet.cli.shared.output import fail
from sandfleet.kube import Kube, KubeError
from sandfleet.resources.installation.install import ensure_namespace, install_crds, refuse_sandboxes_in
from sandfleet.resources.installation.uninstall import remove_finalizers, wait_until_stopped
from sandfleet.resources.installation.webhooks import remove_configuration
from sandfleet.resources.keys import generated
from sandfleet.resources.keys.console import ensure_signing_key
from sandfleet.resources.names import SYSTEM_NAMESPACE
from sandfleet.runtime import nats_accounts
from sandfleet.runtime.discovery import load_service, load_sidecar, service_names, sidecar_names
from sandfleet.runtime.service import Service

app = typer.Typer()

RUNNABLE = [*service_names(), *sidecar_names()]


@app.command(context_settings={"allow_extra_args": True, "allow_interspersed_args": False})
def run(
    context: typer.Context, service: Annotated[str, typer.Argument(help=f"One of {', '.join(RUNNABLE)}.")]
) -> None:
    """Run one service or sidecar. `sandfleet run SERVICE --help` lists its settings."""
    if service not in RUNNABLE:
        raise typer.BadParameter(f"must be one of {', '.join(RUNNABLE)}", param_hint="SERVICE")
    found = load_sidecar(service) if service in sidecar_names() else load_service(service)
    if not isinstance(found, Service):
        found(context.args)
        return
    from sandfleet.runtime.main import main

    main(found, context.args)


@app.command()
@hub_command
async def install(
    hub: Kube,
    system_namespace: SystemNamespace = SYSTEM_NAMESPACE,
    secrets: Annotated[
        bool, typer.Option("--secrets", help="Also make the keys and passwords that are missing.")
    ] = False,
) -> None:
    """Put the CRDs, and the namespace for the services' Leases, into a cluster."""
    try:
        installed = [*await install_crds(hub), f"namespace {system_namespace}"]
        await ensure_namespace(hub, system_namespace)
        await ensure_signing_key(hub, system_namespace)
        if secrets:
            await refuse_sandboxes_in(hub, system_namespace)
            users = [nats_accounts.ADMIN_USER, *nats_accounts.nats_users()]
            installed += [
                f"secret {name}" for name in await generated.ensure_secrets(hub, system_namespace, users)
            ]
            # The accounts' imports must be those of this release.
            await tenant_store.change_tenants(hub, system_namespace, dict)
    except KubeError as error:
        fail(str(error))  # The cluster may be a member, so the message does not name the hub.
    typer.echo("\n".join(f"installed {what}" for what in installed))


@app.command()
@hub_command
async def uninstall(hub: Kube, system_namespace: SystemNamespace = SYSTEM_NAMESPACE) -> None:
    """Take Sandfleet's finalizers and webhooks off, once its services have stopped. It deletes no data."""
    if await remove_configuration(hub):
        typer.echo("removed the webhooks")
    await wait_until_stopped(hub, system_namespace)
    freed = await remove_finalizers(hub)
    typer.echo("\n".join(f"took the finalizer off {name}" for name in freed) or "no finalizer is left")


@app.command("nats-config")
@hub_command
async def nats_config(hub: Kube, system_namespace: SystemNamespace = SYSTEM_NAMESPACE) -> None:
    """Print the accounts block for a NATS server of your own, with each service's user and password."""
    users = nats_accounts.nats_users()
    passwords = await generated.read_secret(hub, system_namespace, generated.NATS_USERS)
    if missing := [user for user in (nats_accounts.ADMIN_USER, *users) if user not in passwords]:
        fail(f"there is no password for {missing[0]} yet: run `sandfleet install --secrets`")
    typer.echo("# Give your jetstream block a `key`: the streams hold claims' variables and tokens.")
    typer.echo(nats_accounts.accounts_block(nats_accounts.services_account(users, passwords)), nl=False)

"""Says what `sandfleet clusters add` has set up."""

import typer

from sandfleet.cli.shared.output import printable
from sandfleet.resources.fleet.members import NO_NAMESPACE
from sandfleet.resources.registration import Registered, Request
from sandfleet.resources.registration.manifest import Manifest


def describe(registered: Registered, request: Request) -> None:
    synced = [*registered.resources, *(["every custom resource"] if request.all_custom_resources else [])]
    if not registered.reads_everything:
        rights = "those, and CustomResourceDefinitions. To sync more, repeat this command"
    elif request.grant_all_reads:
        rights = "everything, Secrets too"
    else:
        cause = "--all-custom-resources" if request.all_custom_resources else "*.*"
        rights = f"everything, Secrets too, because {cause} implies --grant-all-reads"
    setup = registered.connector
    where = "through its connector" if setup and setup.carries_api else f"at {registered.endpoint.server}"
    typer.echo(printable(f"Registered {registered.name}, {where}."))
    if setup:
        carries = "sandboxes' traffic and API calls" if setup.carries_api else "sandboxes' traffic"
        typer.echo(
            printable(f"  Connector: {registered.connector_image}, which dials {setup.hub} for {carries}")
        )
    typer.echo(f"  Syncs:     {', '.join(synced)}")
    typer.echo(f"  Through:   {registered.account}")
    typer.echo(f"  May read:  {rights}")
    if registered.open_to is not None:
        typer.echo(printable(f"  Open to:   {registered.open_to}"))
        typer.echo("  May write: namespaces, and in every one Pods, Secrets and the other reflected kinds")
    if registered.sandboxes:
        hosts = "sandboxes" if registered.open_to != NO_NAMESPACE else "sandboxes, once you give --open-to"
        typer.echo(f"  Hosts:     {hosts if registered.sandboxes == 'true' else 'no new sandboxes'}")
    if registered.overlap:
        typer.echo(
            f"warning: its pod addresses {registered.overlap} overlap the hub's. The gateway dials them "
            "directly, so it cannot tell such sandboxes apart. Give it a --connector",
            err=True,
        )
    if registered.endpoint.insecure:
        typer.echo(
            "warning: the context has insecure-skip-tls-verify, so the hub will not verify the member's "
            "certificate either, and whoever is between them can take the token",
            err=True,
        )


def describe_manifest(manifest: Manifest) -> None:
    name = manifest.registered.name
    typer.echo(f"{name} gets Ready once the manifest is applied there. `sandfleet clusters list` shows that.")
    if not manifest.has_credential:
        typer.echo("The connector keeps its credential, which is therefore not in this manifest.")
        typer.echo(f"  If it never got one:  sandfleet clusters rotate-connector {name} --print-manifest")

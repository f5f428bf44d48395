"""`sandfleet clusters`: the hub's members."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from sandfleet.cli.fleet import connectors
from sandfleet.cli.fleet.confirmation import ask_to_proceed, confirm_closing
from sandfleet.cli.fleet.connectors import MemberName
from sandfleet.cli.fleet.description import describe, describe_manifest
from sandfleet.cli.shared.hub import HubContext, Kubeconfig, SystemNamespace, with_hub
from sandfleet.cli.shared.options import Output, duration_option
from sandfleet.cli.shared.output import Format, fail, print_json, print_table, printable, short_duration
from sandfleet.kube import HUB, Kube
from sandfleet.messages.labels import quoted
from sandfleet.resources import registration
from sandfleet.resources.fleet.members import CORDONED_ANNOTATION
from sandfleet.resources.names import PEDIA_CLUSTERS, REPLICAS_ANNOTATION, SYSTEM_NAMESPACE
from sandfleet.resources.registration import RegistrationError, Request, Summary
from sandfleet.resources.registration.errors import suggestion

app = typer.Typer(help="Add, list, cordon and remove the hub's member clusters.", no_args_is_help=True)
app.add_typer(connectors.app)

DEFAULT_TIMEOUT_SECONDS = 60


@app.command()
def add(
    context: Annotated[str | None, typer.Option(help="The member's context in your kubeconfig.")] = None,
    name: Annotated[str | None, typer.Option(help="Its name in the hub. By default the context's.")] = None,
    resources: Annotated[
        str,
        typer.Option(
            metavar="NAME,...",
            show_default=False,
            help="What to sync, named as for kubectl. *.GROUP is a whole group. *.* is everything, and "
            f"implies --grant-all-reads. By default {registration.DEFAULT_RESOURCES.replace(',', ', ')}.",
        ),
    ] = registration.DEFAULT_RESOURCES,
    all_custom_resources: Annotated[
        bool,
        typer.Option(
            "--all-custom-resources", help="Also sync every custom resource. Implies --grant-all-reads."
        ),
    ] = False,
    grant_all_reads: Annotated[
        bool,
        typer.Option(
            "--grant-all-reads",
            help="Let the account read everything, Secrets too, so that syncResources can be edited later.",
        ),
    ] = False,
    open_to: Annotated[
        str | None,
        typer.Option(
            metavar="NAMESPACE,...",
            help="Let these namespaces of the hub be offloaded to it; * is any text, and a lone - is none. "
            "The account may then write Pods, Secrets and more in all of the member. By default no change.",
        ),
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Do not ask before --open-to stops pods in the member.")
    ] = False,
    sandboxes: Annotated[
        bool | None,
        typer.Option(
            help="Host the pools of the namespaces that it is open to: installs their CRDs, and grants the "
            "rights. --no-sandboxes withdraws them as their claims end. By default no change.",
        ),
    ] = None,
    priority: Annotated[
        int | None,
        typer.Option(
            min=-(10**6),
            max=10**6,
            help="After the hub, claims prefer members of higher priority. By default 0.",
        ),
    ] = None,
    server: Annotated[
        str | None,
        typer.Option(metavar="URL", help="The member's address from the hub. By default the context's."),
    ] = None,
    connector: connectors.HubAddress = None,
    no_connector: connectors.NoConnector = False,
    direct_api: connectors.DirectApi = None,
    connector_image: connectors.Image = None,
    connector_pull_secret: connectors.PullSecret = None,
    connector_proxy: connectors.ProxyAddress = None,
    print_manifest: connectors.PrintManifest = False,
    timeout: Annotated[
        float | None,
        duration_option(
            "How long to wait until the member is Ready; 0 does not wait. By default 1m, or 3m to link."
        ),
    ] = None,
    kubeconfig: Kubeconfig = None,
    hub_context: HubContext = None,
    system_namespace: SystemNamespace = SYSTEM_NAMESPACE,
) -> None:
    """Make an account in a cluster, read-only unless opened, and register it. Safe to repeat."""
    request = Request(
        context=context,
        kubeconfig=kubeconfig,
        name=name,
        server=server,
        resources=resources,
        all_custom_resources=all_custom_resources,
        grant_all_reads=grant_all_reads,
        open_to=open_to,
        sandboxes=sandboxes,
        priority=priority,
        connector=connector,
        no_connector=no_connector,
        direct_api=direct_api,
        connector_image=connector_image,
        connector_pull_secret=connector_pull_secret,
        connector_proxy=connector_proxy,
        system_namespace=system_namespace,
    )

    async def register_and_wait(hub: Kube) -> None:
        if not yes:
            await confirm_closing(hub, request)
        registered = await registration.register(hub, request)
        describe(registered, request)
        usual = connectors.LINK_TIMEOUT_SECONDS if registered.connector else DEFAULT_TIMEOUT_SECONDS
        if seconds := usual if timeout is None else timeout:
            await connectors.wait_until_linked(hub, registered, request, seconds)
            summary = await registration.wait_for_conditions(hub, registered.name, ["Ready"], seconds)
            typer.echo(printable(f"{summary.name} is Ready, with Kubernetes {summary.version}."))

    async def register_and_print(hub: Kube) -> None:
        with redirect_stdout(sys.stderr):  # The manifest alone goes to the file.
            if not yes:
                await confirm_closing(hub, request)
            manifest = await registration.register_by_manifest(hub, request)
            describe(manifest.registered, request)
            describe_manifest(manifest)
        connectors.print_objects(manifest.objects, manifest.registered.name, "--server-side")

    with_hub(register_and_print if print_manifest else register_and_wait, kubeconfig, hub_context)


@app.command("list")
def list_clusters(
    kubeconfig: Kubeconfig = None, hub_context: HubContext = None, output: Output = Format.TABLE
) -> None:
    """Show each member, how much of it is synced, and the first thing that is wrong."""

    async def summaries(hub: Kube) -> list[Summary]:
        with registration.in_hub():
            return [registration.summarise(cluster) async for cluster in hub.items(PEDIA_CLUSTERS)]

    found = with_hub(summaries, kubeconfig, hub_context)
    if output is Format.JSON:
        print_json({"clusters": [summary.plain() for summary in found]})
        return
    heading = ("NAME", "READY", "VERSION", "APISERVER", "LINKS", "SYNCED", "LAG", "PROBLEM")
    print_table([heading, *map(_row, found)])


@app.command()
def remove(
    name: MemberName,
    context: Annotated[
        str | None,
        typer.Option(help="The member's context, to remove the account and any connector there too."),
    ] = None,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Do not ask before ending sandboxes or offloaded pods.")
    ] = False,
    timeout: Annotated[
        float, duration_option("How long to wait until the member is removed; 0 does not wait.")
    ] = DEFAULT_TIMEOUT_SECONDS,
    kubeconfig: Kubeconfig = None,
    hub_context: HubContext = None,
    system_namespace: SystemNamespace = SYSTEM_NAMESPACE,
) -> None:
    """Take a member and its inventory out of the hub. It asks first if the hub has workloads there."""

    def confirm(workloads: str) -> None:
        typer.echo(printable(f"In {name}, this gives up {workloads}."))
        typer.echo("The hub ends such sandboxes and deletes such pods. Nothing in the member is deleted.")
        if not yes:
            typer.echo(f"To let them finish first:  kubectl delete pediacluster {name} --wait=false")
            ask_to_proceed()

    done = with_hub(
        lambda hub: registration.unregister(
            hub,
            name,
            seconds=timeout,
            confirm=confirm,
            context=context,
            kubeconfig=kubeconfig,
            system_namespace=system_namespace,
        ),
        kubeconfig,
        hub_context,
    )
    for place, objects in (("the hub", done.removed_from_hub), ("the member", done.removed_from_member)):
        if objects:
            typer.echo(f"Removed from {place}: {', '.join(objects)}.")
    if done.left_in_member:
        typer.echo(f"Left in the member, with a token that still works: {', '.join(done.left_in_member)}.")
        typer.echo(f"  To remove them:  sandfleet clusters remove {name} --context CONTEXT")
    elif context is not None and not done.removed_from_member:
        typer.echo("The member had no account from `sandfleet clusters add` to remove.")


@app.command()
def cordon(name: MemberName, kubeconfig: Kubeconfig = None, hub_context: HubContext = None) -> None:
    """Stop new claims in a member. Its sandboxes run on, and its pools stay warm."""
    _set_cordon(name, "true", kubeconfig, hub_context)
    typer.echo(f"{name} is cordoned. `sandfleet pools` shows what is still claimed there.")


@app.command()
def uncordon(name: MemberName, kubeconfig: Kubeconfig = None, hub_context: HubContext = None) -> None:
    """Let a member take claims again."""
    _set_cordon(name, None, kubeconfig, hub_context)
    typer.echo(f"{name} is not cordoned.")


def _set_cordon(name: str, value: str | None, kubeconfig: str | None, context: str | None) -> None:
    if name == HUB:
        advice = f"give its pools 0 replicas, and the members theirs in the annotation {REPLICAS_ANNOTATION}"
        fail(f"the hub cannot be cordoned: {advice}")

    async def annotate(hub: Kube) -> None:
        known = [cluster["metadata"]["name"] async for cluster in hub.items(PEDIA_CLUSTERS)]
        if name not in known:
            raise RegistrationError(f"no cluster named {quoted(name)} is registered{suggestion(name, known)}")
        await hub.patch(PEDIA_CLUSTERS, "", name, {"metadata": {"annotations": {CORDONED_ANNOTATION: value}}})

    with_hub(annotate, kubeconfig, context)


def _row(summary: Summary) -> tuple[object, ...]:
    synced = f"{summary.resources_synced}/{summary.resources}"
    lag = None if summary.lag_seconds is None else short_duration(summary.lag_seconds)
    return (
        summary.name,
        summary.ready,
        summary.version,
        summary.apiserver,
        summary.links,
        synced,
        lag,
        summary.problem,
    )

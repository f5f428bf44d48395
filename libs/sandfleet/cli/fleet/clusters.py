"""`sandfleet clusters`: the hub's members."""

from typing import Annotated

import typer

from sandfleet.cli.fleet.confirmation import ask_to_proceed, confirm_closing
from sandfleet.cli.shared.hub import HubContext, Kubeconfig, SystemNamespace, with_hub
from sandfleet.cli.shared.options import Output, duration_option
from sandfleet.cli.shared.output import Format, fail, print_json, print_table, printable, short_duration
from sandfleet.kube import HUB, Kube
from sandfleet.messages.labels import quoted
from sandfleet.resources import registration
from sandfleet.resources.fleet.members import CORDONED_ANNOTATION, NO_NAMESPACE
from sandfleet.resources.names import PEDIA_CLUSTERS, REPLICAS_ANNOTATION, SYSTEM_NAMESPACE
from sandfleet.resources.registration import Registered, RegistrationError, Request, Summary
from sandfleet.resources.registration.errors import suggestion

app = typer.Typer(help="Add, list, cordon and remove the hub's member clusters.", no_args_is_help=True)

DEFAULT_TIMEOUT_SECONDS = 60

MemberName = Annotated[str, typer.Argument(help="The member's name in the hub.")]


@app.command()
def add(
    context: Annotated[str, typer.Option(help="The member's context in your kubeconfig.")],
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
    timeout: Annotated[
        float, duration_option("How long to wait until the member is Ready; 0 does not wait.")
    ] = DEFAULT_TIMEOUT_SECONDS,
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
        system_namespace=system_namespace,
    )

    async def register_and_wait(hub: Kube) -> None:
        if not yes:
            await confirm_closing(hub, request)
        registered = await registration.register(hub, request)
        _describe(registered, request)
        if timeout:
            summary = await registration.wait_for_conditions(hub, registered.name, ["Ready"], timeout)
            typer.echo(printable(f"{summary.name} is Ready, with Kubernetes {summary.version}."))

    with_hub(register_and_wait, kubeconfig, hub_context)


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
        str | None, typer.Option(help="The member's context, to remove the account there too.")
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


def _describe(registered: Registered, request: Request) -> None:
    synced = [*registered.resources, *(["every custom resource"] if request.all_custom_resources else [])]
    if not registered.reads_everything:
        rights = "those, and CustomResourceDefinitions. To sync more, repeat this command"
    elif request.grant_all_reads:
        rights = "everything, Secrets too"
    else:
        cause = "--all-custom-resources" if request.all_custom_resources else "*.*"
        rights = f"everything, Secrets too, because {cause} implies --grant-all-reads"
    typer.echo(printable(f"Registered {registered.name}, at {registered.endpoint.server}."))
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
            "directly, so it cannot tell such sandboxes apart",
            err=True,
        )
    if registered.endpoint.insecure:
        typer.echo(
            "warning: the context has insecure-skip-tls-verify, so the hub will not verify the member's "
            "certificate either, and whoever is between them can take the token",
            err=True,
        )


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

"""`sandfleet search`."""

import contextlib
from enum import StrEnum
from typing import Annotated, Any

import typer

from sandfleet.cli.search import output as search_output
from sandfleet.cli.search import query as search_query
from sandfleet.cli.search.result import Result, by_owner
from sandfleet.cli.shared.options import Selector
from sandfleet.cli.shared.output import fail, printable
from sandfleet.cli.shared.running import run
from sandfleet.client.search import COLLECTIONS, SearchApi, SearchError
from sandfleet.kube import CredentialsError, KubeError

MAX_WARNINGS_REMEMBERED = 1000

app = typer.Typer()


class SearchFormat(StrEnum):
    TABLE = "table"
    WIDE = "wide"
    JSON = "json"
    NAME = "name"


def _time_option(help_: str) -> Any:
    return typer.Option(parser=search_query.timestamp, metavar="WHEN", help=help_)


@app.command()
def search(
    resource: Annotated[
        str,
        typer.Argument(help=f"As for kubectl: pods, deploy, po,svc. Or one of {', '.join(COLLECTIONS)}."),
    ],
    names: Annotated[list[str] | None, typer.Argument(help="Only objects of these names.")] = None,
    cluster: Annotated[list[str] | None, typer.Option(help="Only these clusters.")] = None,
    namespace: Annotated[
        list[str] | None, typer.Option("--namespace", "-n", help="Only these namespaces.")
    ] = None,
    _: Annotated[bool, typer.Option("--all-namespaces", "-A", help="Search all, as by default.")] = False,
    selector: Selector = None,
    field_selector: Annotated[
        str, typer.Option(help="Fields to match, on any path: status.phase!=Running.")
    ] = "",
    contains: Annotated[list[str] | None, typer.Option(help="Only names that contain this.")] = None,
    since: Annotated[str | None, _time_option("Created since a date, or a duration ago.")] = None,
    before: Annotated[str | None, _time_option("Created before a date, or a duration ago.")] = None,
    owned_by: Annotated[
        str | None, typer.Option(metavar="KIND/NAME", help="Only what belongs to this, also indirectly.")
    ] = None,
    seniority: Annotated[
        int | None,
        typer.Option(
            min=0,
            help="How many owners lie between --owned-by and the objects. By default the fewest possible.",
        ),
    ] = None,
    sort_by: Annotated[
        list[str] | None,
        typer.Option(help=f"Sort by {', '.join(search_query.SORT_KEYS)}. A leading - reverses."),
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Show at most this many objects.")] = None,
    kubeconfig: Annotated[str | None, typer.Option(help="The kubeconfig. By default $KUBECONFIG.")] = None,
    context: Annotated[str, typer.Option(help="The context that leads to the search service.")] = "search",
    output: Annotated[
        SearchFormat, typer.Option("--output", "-o", help="The output format.")
    ] = SearchFormat.TABLE,
) -> None:
    """Find objects in all clusters and namespaces. Options for several values repeat, or take commas."""
    if seniority is not None and owned_by is None:
        raise typer.BadParameter("goes with --owned-by", param_hint="--seniority")
    owner = None if owned_by is None else search_query.kind_and_name(owned_by)
    resource, has_name, name = resource.partition("/")
    namespaces = search_query.split(namespace, "--namespace")
    query = {
        "names": ",".join(search_query.split([*([name] if has_name else []), *(names or [])], "NAMES")),
        "clusters": ",".join(search_query.split(cluster, "--cluster")),
        "namespaces": ",".join(namespaces),
        "labelSelector": search_query.label_selector(selector, search_query.split(contains, "--contains")),
        "fieldSelector": field_selector,
        "since": since or "",
        "before": before or "",
        "orderby": search_query.order(search_query.split(sort_by, "--sort-by")),
    }

    async def find_and_print() -> None:
        async with contextlib.aclosing(await SearchApi.connect(kubeconfig, context, _Warnings().show)) as api:
            target = await api.target(resource, namespaces[0] if len(namespaces) == 1 else "")
            parts = await by_owner(api, query, *owner, seniority) if owner else [[query]]
            as_table = output in (SearchFormat.TABLE, SearchFormat.WIDE)
            result = Result(api, target, limit, as_table)
            pages = result.pages(parts)
            if as_table:
                wide = output is SearchFormat.WIDE
                await search_output.print_rows(pages, wide=wide, add_namespace=target.lacks_namespace_column)
            elif output is SearchFormat.JSON:
                await search_output.print_list(pages)
            else:
                await search_output.print_names(pages)
            if result.is_cut:
                typer.echo(f"more objects match than --limit {limit} shows", err=True)
            elif as_table and not result.count:
                typer.echo("nothing found", err=True)

    try:
        run(find_and_print())
    except (CredentialsError, KubeError, SearchError) as error:
        fail(str(error))


class _Warnings:
    """Every page repeats them."""

    def __init__(self) -> None:
        self._shown: set[str] = set()

    def show(self, warning: str) -> None:
        if warning not in self._shown:
            typer.echo(f"warning: {printable(warning)}", err=True)
        if len(self._shown) < MAX_WARNINGS_REMEMBERED:
            self._shown.add(warning)

"""Printing the pages of a search as they arrive."""

import json
import textwrap
from collections.abc import AsyncIterator

import typer

from sandfleet.cli.shared.output import print_table, printable
from sandfleet.inventory.model import CLUSTER_ANNOTATION
from sandfleet.kube import Json

MAX_ROWS_ALIGNED_TOGETHER = 20_000


async def print_rows(tables: AsyncIterator[Json], *, wide: bool, add_namespace: bool) -> None:
    lines: list[list[object]] = []
    headed: list[Json] = []
    try:
        async for table in tables:
            columns = table["columnDefinitions"]
            shown = [index for index, column in enumerate(columns) if wide or not column.get("priority")]
            for row in table["rows"] or ():
                if columns != headed:
                    headed = columns
                    lines.append([columns[index]["name"].upper() for index in shown])
                    lines[-1][1:1] = ["NAMESPACE"] if add_namespace else []
                lines.append([_cell(row["cells"][index]) for index in shown])
                lines[-1][1:1] = [row["object"]["metadata"].get("namespace")] if add_namespace else []
            if len(lines) >= MAX_ROWS_ALIGNED_TOGETHER:
                print_table(lines)
                lines = []
    finally:
        print_table(lines)


async def print_names(lists: AsyncIterator[Json]) -> None:
    async for obj in _objects(lists):
        meta = obj["metadata"]
        cluster = meta["annotations"][CLUSTER_ANNOTATION]
        typer.echo(printable(f"{cluster}/{meta.get('namespace', '')}/{obj['kind'].lower()}/{meta['name']}"))


async def print_list(lists: AsyncIterator[Json]) -> None:
    """A failure on the way leaves the JSON unfinished, so that no program takes a part for the whole."""
    opening, is_open = '{\n  "apiVersion": "v1",\n  "kind": "List",\n  "items": [', False
    async for obj in _objects(lists):
        # Unlike orjson, json escapes every character that could steer a terminal.
        written = textwrap.indent(json.dumps(obj, indent=2), "    ")
        typer.echo(f"{',' if is_open else opening}\n{written}", nl=False)
        is_open = True
    typer.echo("\n  ]\n}" if is_open else f"{opening}]\n}}")


async def _objects(lists: AsyncIterator[Json]) -> AsyncIterator[Json]:
    async for page in lists:
        implied = {"apiVersion": page["apiVersion"], "kind": page["kind"].removesuffix("List")}
        for obj in page.get("items") or ():
            yield implied | obj


def _cell(value: object) -> object:
    return str(value).lower() if isinstance(value, bool) else value

"""`sandfleet template`."""

import os
import sys
import time
from datetime import datetime
from pathlib import Path
from typing import Annotated, Unpack

import typer

from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.options import Output
from sandfleet.cli.shared.output import (
    Format,
    fail,
    print_json,
    print_table,
    printable,
    printable_lines,
    short_duration,
)
from sandfleet.client import AsyncClient, BuildFailed, BuildInfo, BuildLogEntry, Run, TagInfo, TemplateInfo
from sandfleet.client.templates.options import TemplateOptions
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.templates import BuildReply, TagsReply, TemplateReply, TemplatesReply, is_build_id

PASSWORD_VARIABLE = "SANDFLEET_REGISTRY_PASSWORD"

app = typer.Typer(help="Build and manage templates.", no_args_is_help=True)

Name = Annotated[str, typer.Argument(metavar="NAME", help="A template's name.")]
Tags = Annotated[list[str], typer.Argument(metavar="TAG...", help="One or more tags.")]
Build = Annotated[
    str,
    typer.Argument(metavar="BUILD", help="A build's id, or NAME or NAME:TAG for the newest build of that."),
]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", help="By default 'default'.")]


@app.command()
@client_command
async def build(
    client: AsyncClient,
    template: Annotated[str, typer.Argument(metavar="NAME[:TAG]", help="The template to build.")],
    context: Annotated[
        Path | None, typer.Argument(metavar="[FOLDER]", help="The folder with the Dockerfile and its files.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--file", "-f", help="The Dockerfile. By default FOLDER/Dockerfile.")
    ] = None,
    run: Annotated[
        list[str] | None, typer.Option(metavar="COMMAND", help="A step to run, after any of a Dockerfile.")
    ] = None,
    registry_user: Annotated[
        str | None,
        typer.Option(help=f"Log in to the image's registry, with ${PASSWORD_VARIABLE} or else stdin."),
    ] = None,
    wait: Annotated[bool, typer.Option(help="Show the log on stderr, and wait for the build's end.")] = True,
    output: Output = Format.TABLE,
    **options: Unpack[TemplateOptions],
) -> None:
    """Build a template from a Dockerfile, an image or another template."""
    try:
        built = await (client.templates.build if wait else client.templates.start_build)(
            template,
            on_log=lambda entry: typer.echo(_log_line(entry), err=True),
            dockerfile=file or (context and context / "Dockerfile"),
            context=context,
            steps=[Run(command) for command in run or ()],
            registry={"username": registry_user, "password": _password()} if registry_user else None,
            **options,
        )
    except BuildFailed as failure:
        if output is Format.JSON:
            print_json(BuildReply(build=failure.build, error=failure.info).plain())
        fail(str(failure).partition(" Its last output:\n")[0])  # The log has just shown that.
    _print_build(built, output)


@app.command("list")
@client_command
async def list_templates(
    client: AsyncClient, namespace: Namespace = None, output: Output = Format.TABLE
) -> None:
    """Show your templates, and the pools that you can build on."""
    found = await client.templates.list(namespace=namespace)
    if output is Format.JSON:
        print_json(TemplatesReply(templates=found).plain())
    else:
        print_table([("NAME", "STATE", "CPUS", "MEMORY", "IMAGE", "BUILDS", "AGE"), *map(_row, found)])


@app.command()
@client_command
async def inspect(
    client: AsyncClient, template: Name, namespace: Namespace = None, output: Output = Format.TABLE
) -> None:
    """Show a template's builds, newest first, with the tags that lead to each."""
    tags = await client.templates.tags(template, namespace=namespace)
    builds = await client.templates.builds(template, namespace=namespace)
    if output is Format.JSON:
        print_json({"tags": [each.plain() for each in tags], "builds": [each.plain() for each in builds]})
        return
    header = ("BUILD", "STATE", "TAGS", "CPUS", "MEMORY", "IMAGE", "AGE", "MESSAGE")
    print_table([header, *(_build_row(each, tags) for each in builds)])


@app.command()
@client_command
async def logs(
    client: AsyncClient,
    build: Build,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the build ends.")] = False,
    namespace: Namespace = None,
    output: Output = Format.TABLE,
) -> None:
    """Show a build's log. As JSON, each entry is one line."""
    build_id = await _build_id(client, build, namespace)
    async for entry in client.templates.logs(build_id, follow=follow, namespace=namespace):
        typer.echo(entry.encode() if output is Format.JSON else _log_line(entry))


@app.command()
@client_command
async def cancel(
    client: AsyncClient, build: Build, namespace: Namespace = None, output: Output = Format.TABLE
) -> None:
    """Stop a build."""
    build_id = await _build_id(client, build, namespace)
    _print_build(await client.templates.cancel(build_id, namespace=namespace), output)


@app.command()
@client_command
async def tag(
    client: AsyncClient,
    template: Annotated[str, typer.Argument(metavar="NAME[:TAG]", help="A build, also as NAME:BUILD.")],
    tags: Tags,
    namespace: Namespace = None,
    output: Output = Format.TABLE,
) -> None:
    """Give tags to a ready build. A tag that another build has moves to this one."""
    _print_build(await client.templates.tag(template, tags, namespace=namespace), output)


@app.command()
@client_command
async def untag(
    client: AsyncClient,
    template: Name,
    tags: Tags,
    namespace: Namespace = None,
    output: Output = Format.TABLE,
) -> None:
    """Remove tags from a template."""
    left = await client.templates.untag(template, tags, namespace=namespace)
    if output is Format.JSON:
        print_json(TagsReply(tags=left).plain())
    else:
        typer.echo(printable(f"tags of {template}: {', '.join(each.tag for each in left) or 'none'}"))


@app.command()
@client_command
async def delete(
    client: AsyncClient, template: Name, namespace: Namespace = None, output: Output = Format.TABLE
) -> None:
    """Delete a template with all its builds. Release its sandboxes first."""
    deleted = await client.templates.delete(template, namespace=namespace)
    if output is Format.JSON:
        print_json(TemplateReply(template=deleted).plain())
    else:
        typer.echo(printable(f"deleted {deleted.name}"))


def _password() -> str:
    if password := os.environ.get(PASSWORD_VARIABLE):
        return password
    if sys.stdin.isatty():
        return str(typer.prompt("The registry's password", hide_input=True, err=True))
    if not (password := sys.stdin.read().strip("\r\n")):
        raise SandfleetError(
            Code.INVALID, f"--registry-user needs a password, in ${PASSWORD_VARIABLE} or on stdin"
        )
    return password


async def _build_id(client: AsyncClient, build: str, namespace: str | None) -> str:
    name, _, rest = build.partition(":")
    if is_build_id(rest or name):
        return rest or name
    builds = await client.templates.builds(name, namespace=namespace)
    if newest := next((each for each in builds if not rest or rest in each.tags), None):
        return newest.id
    raise SandfleetError(Code.NOT_FOUND, f"{build} has no build")


def _log_line(entry: BuildLogEntry) -> str:
    step = f"[{printable(entry.step)}] " if entry.step else ""
    level = {"warn": "warning: ", "error": "error: "}.get(entry.level, "")
    return f"{step}{level}{printable_lines(entry.message)}"


def _print_build(build: BuildInfo, output: Format) -> None:
    if output is Format.JSON:
        print_json(BuildReply(build=build).plain())
        return
    rows = [
        ("template", build.template),
        ("build", build.id),
        ("state", build.state),
        ("tags", ", ".join(build.tags)),
        ("image", build.image),
        ("size", f"{build.cpu_count} CPUs, {build.memory_mb} MiB"),
        ("message", build.message),
    ]
    print_table(row for row in rows if row[1])


def _row(template: TemplateInfo) -> tuple[object, ...]:
    build = template.build
    state = "pool" if template.is_pool else build.state if build else "unbuilt"
    sizes = (build.cpu_count, f"{build.memory_mb} MiB", build.image) if build else ("", "", "")
    return template.name, state, *sizes, template.build_count, _age(template.created_at)


def _build_row(build: BuildInfo, tags: list[TagInfo]) -> tuple[object, ...]:
    leading = ",".join(each.tag for each in tags if each.ready_build == build.id)
    sizes, message = (build.cpu_count, f"{build.memory_mb} MiB"), (build.message or "").partition("\n")[0]
    return build.id, build.state, leading, *sizes, build.image, _age(build.created_at), message


def _age(since: datetime) -> str:
    return short_duration(time.time() - since.timestamp())

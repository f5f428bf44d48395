"""`sandfleet files`."""

import stat
from typing import Annotated, Any

import orjson
import typer
from pydantic.alias_generators import to_camel

from sandfleet.cli.sandboxes.copy import FileUser, in_sandbox
from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.options import ClaimId, Output, duration_option
from sandfleet.cli.shared.output import Format, print_json, print_table
from sandfleet.client import AsyncClient, FileInfo
from sandfleet.client.files import DEFAULT_URL_SECONDS, AsyncFiles

Place = Annotated[
    str, typer.Argument(metavar="SANDBOX:PATH", help="A path in a sandbox. With --claim, :PATH.")
]

app = typer.Typer(help="List, change, watch and share a sandbox's files.", no_args_is_help=True)


@app.command("list")
@client_command
async def list_files(
    client: AsyncClient,
    place: Place,
    claim: ClaimId = None,
    user: FileUser = None,
    depth: Annotated[int, typer.Option(min=1, help="How many levels to go down.")] = 1,
    output: Output = Format.TABLE,
) -> None:
    """List what a folder holds, or describe a file."""
    files, path = await _open(client, place, claim, user)
    top = await files.stat(path)
    found = await files.list(path, depth=depth) if top.is_directory else [top]
    if output is Format.JSON:
        print_json({"files": list(map(_plain, found))})
        return
    rows = [(_mode(each), each.owner, each.size, _modified(each), each.path) for each in found]
    print_table([("MODE", "OWNER", "SIZE", "MODIFIED", "PATH"), *rows])


@app.command()
@client_command
async def mkdir(client: AsyncClient, place: Place, claim: ClaimId = None, user: FileUser = None) -> None:
    """Make a folder and its parents, unless it exists."""
    files, path = await _open(client, place, claim, user)
    await files.make_directory(path)


@app.command()
@client_command
async def move(
    client: AsyncClient,
    place: Place,
    destination: Annotated[str, typer.Argument(help="Its new path in the same sandbox.")],
    claim: ClaimId = None,
    user: FileUser = None,
) -> None:
    """Rename a file or a folder."""
    files, path = await _open(client, place, claim, user)
    await files.move(path, destination.removeprefix(place.partition(":")[0] + ":"))


@app.command()
@client_command
async def remove(client: AsyncClient, place: Place, claim: ClaimId = None, user: FileUser = None) -> None:
    """Delete a file, or a folder with all that it holds."""
    if not place.partition(":")[2]:  # As from a variable that is not set. It would mean the whole home.
        raise typer.BadParameter("name what to delete", param_hint="SANDBOX:PATH")
    files, path = await _open(client, place, claim, user)
    await files.remove(path)


@app.command()
@client_command
async def watch(
    client: AsyncClient,
    place: Place,
    claim: ClaimId = None,
    user: FileUser = None,
    recursive: Annotated[bool, typer.Option("--recursive", "-r", help="Also the folders below it.")] = False,
    seconds: Annotated[float | None, duration_option("When to stop. By default never.", "--timeout")] = None,
    output: Output = Format.TABLE,
) -> None:
    """Print each change in a folder, one to a line."""
    files, path = await _open(client, place, claim, user)
    async with files.watch(path, recursive=recursive, timeout_seconds=seconds or None) as events:
        typer.echo("Watching.", err=True)
        async for event in events:
            if output is Format.JSON:
                typer.echo(orjson.dumps({"type": event.type, "name": event.name}).decode())
            else:
                print_table([(event.type.ljust(6), event.name)])


@app.command()
@client_command
async def url(
    client: AsyncClient,
    place: Place,
    claim: ClaimId = None,
    user: FileUser = None,
    upload: Annotated[bool, typer.Option("--upload", help="A URL to POST the file's content to.")] = False,
    seconds: Annotated[float, duration_option("How long it works.", "--lifetime")] = DEFAULT_URL_SECONDS,
) -> None:
    """Print a signed URL, with which anyone can download or upload that one file."""
    files, path = await _open(client, place, claim, user)
    typer.echo((files.upload_url if upload else files.download_url)(path, lifetime_seconds=seconds))


async def _open(
    client: AsyncClient, place: str, claim: str | None, user: str | None
) -> tuple[AsyncFiles, str]:
    if not (found := in_sandbox(place)):
        raise typer.BadParameter(f"{place!r} must be SANDBOX:PATH", param_hint="SANDBOX:PATH")
    name, path = found
    return (await client.get(name or None, claim=claim)).files.as_user(user), path


def _plain(info: FileInfo) -> dict[str, Any]:
    return {to_camel(name): value for name, value in vars(info).items()}


def _mode(info: FileInfo) -> str:
    kind = stat.S_IFLNK if info.is_symlink else stat.S_IFDIR if info.is_directory else stat.S_IFREG
    return stat.filemode(kind | info.mode & 0o777)


def _modified(info: FileInfo) -> str:
    return f"{info.modified_at.astimezone():%Y-%m-%d %H:%M}" if info.modified_at else ""

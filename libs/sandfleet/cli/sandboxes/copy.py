"""`sandfleet cp`."""

import os
import posixpath
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.options import ClaimId
from sandfleet.cli.shared.output import fail, printable
from sandfleet.client import AsyncClient, AsyncSandbox, Code, FileInfo, SandfleetError
from sandfleet.client.files import AsyncFiles
from sandfleet.messages.labels import quoted
from sandfleet.messages.subjects import is_identifier

MAX_DEPTH = 100
PATHS_PER_CHMOD = 100

FileUser = Annotated[str | None, typer.Option(help="The sandbox's user to act as.")]

app = typer.Typer()


@app.command("cp")
@client_command
async def copy(
    client: AsyncClient,
    source: Annotated[str, typer.Argument(help="A path here, or SANDBOX:PATH. With --claim, :PATH.")],
    destination: Annotated[str, typer.Argument(help="A path on the other side, or a folder to copy into.")],
    claim: ClaimId = None,
    user: FileUser = None,
) -> None:
    """Copy a file or a folder into or out of a sandbox. Links inside a folder are named and left out."""
    far_source, far_destination = in_sandbox(source), in_sandbox(destination)
    far = far_source or far_destination
    if far is None or (far_source and far_destination):
        raise typer.BadParameter("exactly one of the two must be SANDBOX:PATH", param_hint="SOURCE")
    name, path = far
    sandbox = await client.get(name or None, claim=claim)
    try:
        if far_source:
            if destination.endswith("/"):
                Path(destination).mkdir(exist_ok=True)
            await _copy_out(sandbox.files.as_user(user), path, Path(destination))
        else:
            await _copy_in(sandbox, Path(source), path, user)
    except OSError as error:
        fail(str(error))


def in_sandbox(text: str) -> tuple[str, str] | None:
    name, colon, path = text.partition(":")
    return (name, path or ".") if colon and (not name or is_identifier(name)) else None


async def _copy_in(sandbox: AsyncSandbox, source: Path, destination: str, user: str | None) -> None:
    files, programs = sandbox.files.as_user(user), []

    is_folder = await files.exists(destination) and (await files.stat(destination)).is_directory
    is_into = is_folder or destination.endswith("/")
    name = "" if source.name == ".." else source.name
    top = posixpath.normpath(posixpath.join(destination, name) if is_into else destination)
    for here, there, mode in _to_send(source, top):
        if stat.S_ISDIR(mode):
            await files.make_directory(there)
            continue
        await files.upload(here, there)
        if mode & stat.S_IXUSR:
            programs.append(there)
    for start in range(0, len(programs), PATHS_PER_CHMOD):
        paths = [(await files.stat(path)).path for path in programs[start : start + PATHS_PER_CHMOD]]
        if (done := await sandbox.run(["chmod", "+x", "--", *paths], user=user)).exit_code:
            raise SandfleetError(Code.FORBIDDEN, f"copied, but not made executable: {done.stderr}")


def _to_send(here: Path, there: str, depth: int = 0) -> list[tuple[Path, str, int]]:
    """Each with its mode. Found first, so that a folder that is too deep is refused before any copying."""
    found = [(here, there, mode := here.stat().st_mode)]
    if stat.S_ISDIR(mode):
        _check_depth(str(here), depth)
        for child in sorted(here.iterdir()):
            if child.is_symlink() or not (child.is_dir() or child.is_file()):
                _leave_out(str(child))
            else:
                found += _to_send(child, posixpath.join(there, child.name), depth + 1)
    return found


def _check_depth(folder: str, depth: int) -> None:
    if depth >= MAX_DEPTH:
        raise SandfleetError(Code.INVALID, f"{quoted(folder)} is over {MAX_DEPTH} folders deep")


async def _copy_out(files: AsyncFiles, source: str, destination: Path) -> None:
    """The sandbox chooses the names, so none may lead out of the destination, not even by a link here."""

    async def fetch(there: FileInfo, here: Path, depth: int) -> None:
        if not there.is_directory:
            with _as_private_as(there):
                await files.download(there.path, here)
            if there.mode & stat.S_IXUSR and here.is_file():
                here.chmod(here.stat().st_mode | stat.S_IXUSR)
            return
        _check_depth(there.path, depth)
        here.mkdir(there.mode & 0o777 | stat.S_IRWXU, exist_ok=True)
        for child in await files.list(there.path):
            if child.name in ("", ".", "..") or Path(child.name).name != child.name or "\0" in child.name:
                raise SandfleetError(Code.INVALID, f"the sandbox listed a file named {quoted(child.name)}")
            if child.is_symlink:
                _leave_out(child.path)
            elif (here / child.name).is_symlink():
                _leave_out(str(here / child.name))
            else:
                await fetch(child, here / child.name, depth + 1)

    name = posixpath.basename(source.rstrip("/"))
    into = destination / name if destination.is_dir() and name != ".." else destination
    await fetch(await files.stat(source), into, 0)


@contextmanager
def _as_private_as(there: FileInfo) -> Iterator[None]:
    """A new file gives others no right that its source denies them, not even while it arrives."""
    usual = os.umask(0o077)
    os.umask(usual | ~there.mode & 0o077)
    try:
        yield
    finally:
        os.umask(usual)


def _leave_out(path: str) -> None:
    typer.echo(f"left out {printable(path)}: it is neither a plain file nor a folder", err=True)

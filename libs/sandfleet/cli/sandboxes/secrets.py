"""`sandfleet secrets`: keys that sandboxes use without holding them."""

import codecs
import getpass
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from sandfleet.cli.shared.client_command import client_command, pairs
from sandfleet.cli.shared.options import Output
from sandfleet.cli.shared.output import Format, print_json, print_table
from sandfleet.client import AsyncClient, SecretInfo
from sandfleet.messages.base import format_time
from sandfleet.messages.secrets import SecretReply, SecretsReply

MAX_INPUT_BYTES = 64 << 10
# The usual error for a stray argument would repeat it.
_TAKES_NO_VALUE = {"allow_extra_args": True, "ignore_unknown_options": True}

app = typer.Typer(help="Store keys that are added to a sandbox's HTTPS requests.", no_args_is_help=True)

Secret = Annotated[str, typer.Argument(help="A secret's name or id.")]
FromFile = Annotated[Path | None, typer.Option(help="Read the value from this file.")]
FromEnv = Annotated[str | None, typer.Option(metavar="NAME", help="Read the value from this variable.")]
Metadata = Annotated[
    list[str] | None, typer.Option(metavar="KEY=VALUE", help="A note of your own, which is not secret.")
]


@app.command(context_settings=_TAKES_NO_VALUE)
@client_command
async def create(
    client: AsyncClient,
    context: typer.Context,
    name: Annotated[str, typer.Argument(help="The secret's name, which is stored in lower case.")],
    from_file: FromFile = None,
    from_env: FromEnv = None,
    metadata: Metadata = None,
    randomized_placeholder: Annotated[
        bool, typer.Option("--randomized-placeholder", help="Give it a placeholder that cannot be guessed.")
    ] = False,
    output: Output = Format.TABLE,
) -> None:
    """Store a secret, by default from standard input, and print its placeholder."""
    value, notes = _read_value(context, from_file, from_env), pairs("--metadata", metadata or [])
    made = await client.secrets.create(
        name, value, metadata=notes, randomized_placeholder=randomized_placeholder
    )
    _report(made, made.placeholder, output)


@app.command(context_settings=_TAKES_NO_VALUE)
@client_command
async def update(
    client: AsyncClient,
    context: typer.Context,
    secret: Secret,
    from_file: FromFile = None,
    from_env: FromEnv = None,
    metadata: Metadata = None,
    output: Output = Format.TABLE,
) -> None:
    """Give a secret a new value, by default from standard input. Running sandboxes get it too."""
    value = _read_value(context, from_file, from_env)
    notes = pairs("--metadata", metadata) if metadata else None
    updated = await client.secrets.update(secret, value, metadata=notes)
    _report(updated, f"{updated.name} is at version {updated.version}", output)


@app.command()
@client_command
async def get(client: AsyncClient, secret: Secret, output: Output = Format.TABLE) -> None:
    """Show a secret, without its value."""
    found = await client.secrets.get(secret)
    if output is Format.JSON:
        print_json(SecretReply(secret=found).plain())
        return
    notes = [(f"metadata {key}", value) for key, value in found.metadata.items()]
    print_table([*zip(map(str.lower, _COLUMNS), _row(found), strict=True), *notes])


@app.command("list")
@client_command
async def list_secrets(client: AsyncClient, output: Output = Format.TABLE) -> None:
    """Show your secrets, without their values."""
    found = await client.secrets.list()
    if output is Format.JSON:
        print_json(SecretsReply(secrets=found).plain())
    else:
        print_table([_COLUMNS, *map(_row, found)])


@app.command()
@client_command
async def delete(client: AsyncClient, secret: Secret, output: Output = Format.TABLE) -> None:
    """Delete a secret. Running sandboxes no longer get the headers that need it."""
    deleted = await client.secrets.delete(secret)
    _report(deleted, f"deleted {deleted.name}", output)


_COLUMNS = ("NAME", "ID", "VERSION", "UPDATED", "PLACEHOLDER")


def _row(secret: SecretInfo) -> tuple[object, ...]:
    return (
        secret.name,
        secret.id,
        secret.version,
        format_time(secret.updated_at.timestamp()),
        secret.placeholder,
    )


def _report(secret: SecretInfo, line: str, output: Format) -> None:
    if output is Format.JSON:
        print_json(SecretReply(secret=secret).plain())
    else:
        typer.echo(line)


def _read_value(context: typer.Context, file: Path | None, variable: str | None) -> str:
    """No error repeats an argument, since the value may have been given as one."""
    if context.args:
        raise typer.BadParameter(
            "there is an unknown argument or option. A value is never one, since other users can see those: "
            "use standard input, --from-file or --from-env"
        )
    if file and variable is not None:
        raise typer.BadParameter("give --from-file or --from-env, not both")
    if variable is not None:
        if variable not in os.environ:
            raise typer.BadParameter("no such variable is exported: give its name", param_hint="--from-env")
        return os.environ[variable]
    if file is None and sys.stdin.isatty():
        return getpass.getpass("Value: ")
    try:
        with file.open("rb") if file else sys.stdin.buffer as source:
            raw = source.read(MAX_INPUT_BYTES + 1)
    except OSError as error:
        raise typer.BadParameter(f"cannot read it: {error.strerror}", param_hint="--from-file") from None
    if len(raw) > MAX_INPUT_BYTES:
        raise typer.BadParameter(
            f"the input is over {MAX_INPUT_BYTES >> 10} KiB, which is too long for a header"
        )
    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # As PowerShell saves it.
    return raw.decode("utf-16" if is_utf16 else "utf-8", errors="replace")

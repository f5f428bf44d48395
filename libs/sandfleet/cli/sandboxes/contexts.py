"""`sandfleet contexts`."""

from typing import Annotated

import typer

from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.options import ClaimId, Output, SandboxId
from sandfleet.cli.shared.output import Format, print_json, print_table, printable
from sandfleet.client import AsyncClient
from sandfleet.client.code import AsyncContexts

Words = Annotated[
    list[str], typer.Argument(metavar="[SANDBOX] CONTEXT", help="A sandbox's id, and a context's.")
]

app = typer.Typer(help="Manage the contexts in which a sandbox runs code.", no_args_is_help=True)


@app.command("list")
@client_command
async def list_contexts(
    client: AsyncClient, sandbox: SandboxId = None, claim: ClaimId = None, output: Output = Format.TABLE
) -> None:
    """List a sandbox's contexts."""
    found = await (await client.get(sandbox, claim=claim)).contexts.list()
    if output is Format.JSON:
        print_json({"contexts": found})
    else:
        print_table([("ID", "LANGUAGE", "CWD"), *((each.id, each.language, each.cwd) for each in found)])


@app.command()
@client_command
async def create(
    client: AsyncClient,
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    language: Annotated[str | None, typer.Option(help="By default python.")] = None,
    cwd: Annotated[str | None, typer.Option(help="The working directory. By default the home.")] = None,
) -> None:
    """Make a context, and print its id."""
    contexts = (await client.get(sandbox, claim=claim)).contexts
    typer.echo(printable((await contexts.create(language=language, cwd=cwd)).id))


@app.command()
@client_command
async def restart(client: AsyncClient, words: Words, claim: ClaimId = None) -> None:
    """Discard a context's state."""
    await (await _contexts(client, words, claim)).restart(words[-1])


@app.command()
@client_command
async def remove(client: AsyncClient, words: Words, claim: ClaimId = None) -> None:
    """Delete a context."""
    await (await _contexts(client, words, claim)).remove(words[-1])


async def _contexts(client: AsyncClient, words: list[str], claim: str | None) -> AsyncContexts:
    if len(words) != (1 if claim else 2):
        raise typer.BadParameter("give a sandbox or --claim, and then a context", param_hint="CONTEXT")
    return (await client.get(None if claim else words[0], claim=claim)).contexts

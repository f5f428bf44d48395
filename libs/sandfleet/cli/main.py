"""The `sandfleet` command."""

from importlib.metadata import version
from typing import Annotated

import typer

from sandfleet.cli import (
    admin,
    claim,
    clusters,
    copy,
    demo,
    dev,
    doctor,
    execute,
    keys,
    lifetime,
    nats_env,
    offload,
    operate,
    owners,
    sandboxes,
    search,
    shards,
    signing_keys,
    status,
    tail,
)

app = typer.Typer(
    help="Warm sandboxes for AI agents on Kubernetes, claimed over NATS.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Its boxes cut long flags short.
    pretty_exceptions_enable=False,  # They would print locals, among them tokens.
)
for commands in (claim, sandboxes, lifetime, execute, copy, status, tail, search, offload, operate, demo):
    app.add_typer(commands.app)
app.add_typer(nats_env.app)
app.add_typer(doctor.app)
app.add_typer(admin.app, name="admin")
app.add_typer(clusters.app, name="clusters")
app.add_typer(keys.app, name="keys")
app.add_typer(owners.app, name="owners")
app.add_typer(signing_keys.app, name="signing-keys")
app.add_typer(dev.app, name="dev")
app.add_typer(shards.app, name="shards")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(version("sandfleet"))
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass

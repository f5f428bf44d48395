"""`sandfleet shards`."""

import typer

from sandfleet.cli.shards_inject import inject

app = typer.Typer(help="Split services and operators by namespace.", no_args_is_help=True)
app.command()(inject)

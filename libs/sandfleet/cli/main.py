"""The Typer app with every command. Importing this module imports all of them."""

from sandfleet.cli.registry import build_app

app = build_app()

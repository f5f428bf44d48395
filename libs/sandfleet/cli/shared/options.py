"""The flags and arguments that several commands take."""

import os
from typing import Annotated, Any

import typer

from sandfleet.cli.shared.output import Format
from sandfleet.messages import durations
from sandfleet.messages.requests import MAX_RETENTION_SECONDS


def parse_duration(text: str | float) -> float:
    try:
        return durations.parse_duration(str(text))
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


def parse_retention(text: str) -> float:
    return MAX_RETENTION_SECONDS if text == "forever" else parse_duration(text)


def split(texts: list[str]) -> list[str]:
    """The entries of a flag that may be repeated, and may have commas between."""
    return [entry.strip() for text in texts for entry in text.split(",")]


def variables(entries: list[str] | None, flag: str = "--env") -> dict[str, str] | None:
    """Parses --env and its like. A bare NAME takes its value from our environment, off the command line."""
    found = {}
    for name, equals, value in (entry.partition("=") for entry in entries or ()):
        if not equals and name not in os.environ:
            raise typer.BadParameter(f"{name!r} is not set here; give NAME=VALUE", param_hint=flag)
        found[name] = value if equals else os.environ[name]
    return found or None


def duration_option(help_: str, *flags: str) -> Any:
    return typer.Option(*flags, parser=parse_duration, metavar="DURATION", help=help_)


Output = Annotated[Format, typer.Option("--output", "-o", help="A table for people, or JSON for programs.")]
NatsUrl = Annotated[
    str | None,
    typer.Option("--nats-url", help="The NATS servers. By default $SANDFLEET_NATS_URL, else $NATS_URL."),
]
Owner = Annotated[
    str | None, typer.Option(help="The owner to act as. By default $SANDFLEET_OWNER, else 'default'.")
]
SandboxId = Annotated[str | None, typer.Argument(metavar="[SANDBOX]", help="A sandbox's id.")]
ClaimId = Annotated[str | None, typer.Option("--claim", help="A claim's id, in place of SANDBOX.")]
Selector = Annotated[str | None, typer.Option("--selector", "-l", help="Labels to match, as for kubectl.")]
BatchName = Annotated[str | None, typer.Option("--batch", help="The name of a batch of claims.")]

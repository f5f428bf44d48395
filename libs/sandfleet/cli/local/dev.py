"""`sandfleet dev`: the local stack."""

import difflib
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from sandfleet.devstack import Stack

app = typer.Typer(
    help="Run Kubernetes, NATS and every service on this machine, without root or Docker.",
    no_args_is_help=True,
)


class NodeKind(StrEnum):
    PROCESS = "process"
    SIMULATED = "simulated"


DEFAULT_DIRECTORY = Path(".sandfleet")
Directory = Annotated[Path, typer.Option("--dir", help="Where the stack keeps its state and logs.")]
Name = Annotated[
    str,
    typer.Argument(
        help="A service (claimer), a replica (claimer-2), nats, postgres, a cluster (hub, member-1), "
        "one process of a cluster (hub-apiserver) or a connector (member-1-connector)."
    ),
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="SANDFLEET_NAME=VALUE", help="A service setting. May be repeated."),
]


@app.command()
def up(
    directory: Directory = DEFAULT_DIRECTORY,
    fresh: Annotated[
        bool, typer.Option("--fresh", help="Delete the earlier stack's data, and start with none.")
    ] = False,
    members: Annotated[
        int | None,
        typer.Option(help="How many member clusters to start. By default as before, or 0."),
    ] = None,
    connectors: Annotated[
        list[str] | None,
        typer.Option(
            "--connector",
            metavar="MEMBER",
            help="Reach this member, such as member-1, through a connector. May be repeated.",
        ),
    ] = None,
    node: Annotated[
        NodeKind | None,
        typer.Option(
            help="Run pods as local processes, or only report them Ready. By default as before, or process."
        ),
    ] = None,
    postgres: Annotated[
        bool, typer.Option("--postgres", help="Keep the inventory in PostgreSQL instead of SQLite.")
    ] = False,
    pools: Annotated[
        bool, typer.Option(help="On the process node, apply the pools base and code-interpreter-v1.")
    ] = True,
    host_ports: Annotated[
        list[int] | None,
        typer.Option(
            "--host-port",
            metavar="PORT",
            help="Let sandboxes reach this TCP port of the machine's loopback, at host.sandfleet.internal. "
            "May be repeated.",
        ),
    ] = None,
    settings: Settings = None,
) -> None:
    """Start the stack with the data that it had before, return when it is ready, and leave it running."""
    with _stack(directory) as stack:
        from sandfleet.devstack import StackOptions
        from sandfleet.devstack.state import POOLS, State

        earlier = None if fresh else State.load(stack.directory)
        kind = node or (earlier.node if earlier and earlier.has_run else NodeKind.PROCESS)
        options = StackOptions(
            fresh=fresh,
            node=node.value if node else None,
            members=members,
            connectors=connectors or (),
            postgres=postgres,
            pools=POOLS if pools and kind == NodeKind.PROCESS else (),
            host_ports=host_ports or (),
            settings=_parse(settings),
            console=True,
        )
        stack.up(options, progress=lambda line: typer.echo(line, err=True))
    where = "" if directory == DEFAULT_DIRECTORY else f" --dir {shlex.quote(str(directory))}"
    typer.echo(f"The stack is ready. Its logs are in {stack.directory / 'logs'}.")
    typer.echo(f"  To use it:   . {shlex.quote(str(stack.env_file))}")
    typer.echo("  To see it:   sandfleet console")
    typer.echo(f"  To stop it:  sandfleet dev down{where}")


@app.command()
def down(directory: Directory = DEFAULT_DIRECTORY) -> None:
    """Stop every process of the stack, pods included. The data and the logs stay."""
    with _stack(directory) as stack:
        was_running = stack.down()
    typer.echo("The stack is down." if was_running else f"No stack was running in {stack.directory}.")


@app.command()
def stop(name: Name, directory: Directory = DEFAULT_DIRECTORY) -> None:
    """Stop one process, or the control plane of one cluster."""
    with _stack(directory) as stack:
        stack.stop(name)
    typer.echo(f"{name} is stopped.")


@app.command()
def start(name: Name, directory: Directory = DEFAULT_DIRECTORY, settings: Settings = None) -> None:
    """Start one process or cluster again, or a further replica of a service."""
    with _stack(directory) as stack:
        waiting = stack.start(name, _parse(settings))
    typer.echo(
        f"{name} runs, but is not ready while other parts are stopped:" if waiting else f"{name} is ready."
    )
    for line in waiting:
        typer.echo(f"  {line}")


@contextmanager
def _stack(directory: Path) -> Iterator["Stack"]:
    from sandfleet.devstack import Stack, StackError

    try:
        yield Stack(directory)
    except StackError as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(1) from None


def _parse(settings: list[str] | None) -> dict[str, str]:
    parsed = {}
    for setting in settings or ():
        name, equals, value = setting.partition("=")
        if not equals or not name.startswith("SANDFLEET_"):
            raise typer.BadParameter(f"{name!r} is not of the form SANDFLEET_NAME=VALUE", param_hint="--set")
        _check_known(name)
        parsed[name] = value
    return parsed


def _check_known(name: str) -> None:
    from sandfleet.runtime.service import load_services

    fields = {field for service in load_services().values() for field in service.settings.model_fields}
    known = [f"SANDFLEET_{field.upper()}" for field in fields]
    if name not in known:
        [nearest] = difflib.get_close_matches(name, known, n=1, cutoff=0)
        raise typer.BadParameter(f"no service has {name!r}; did you mean {nearest}?", param_hint="--set")

"""Lists the commands by job, and builds the Typer app from the modules that define them."""

from collections.abc import Iterable
from importlib import import_module
from importlib.metadata import version
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

# Under each heading of `sandfleet --help`: a command, and the module whose `app` defines it.
COMMANDS_BY_JOB = {
    "Claim and manage sandboxes": {
        "claim": "sandboxes.claim",
        **dict.fromkeys(("get", "list", "explain", "release", "pools"), "sandboxes.manage"),
        **dict.fromkeys(("extend", "pause", "resume", "retain", "update"), "sandboxes.lifetime"),
        "network": "sandboxes.network",
        **dict.fromkeys(("report", "batches"), "sandboxes.reports"),
        **dict.fromkeys(
            ("expect", "announcement", "announcements", "cancel-announcement"), "sandboxes.announcements"
        ),
        "admin": "sandboxes.admin",
    },
    "Work in a sandbox": {
        "exec": "sandboxes.execute",
        "shell": "sandboxes.execute",
        **dict.fromkeys(("ps", "logs"), "sandboxes.activity"),
        "port-forward": "sandboxes.forward",
        "code": "sandboxes.code",
        "contexts": "sandboxes.contexts",
        "cp": "sandboxes.copy",
        "files": "sandboxes.files",
    },
    "Save and copy sandboxes": dict.fromkeys(
        ("snapshot", "snapshots", "delete-snapshot", "fork"), "sandboxes.snapshots"
    ),
    "Use keys without holding them": {"secrets": "sandboxes.secrets"},
    "Bring your own environment": {"template": "sandboxes.templates"},
    "Watch and troubleshoot": {
        "console": "access.console",
        "status": "observe.status",
        "tail": "observe.tail",
        "doctor": "observe.doctor",
    },
    "Use several clusters": {
        "clusters": "fleet.clusters",
        **dict.fromkeys(("offload", "unoffload"), "fleet.offload"),
        "search": "search.command",
    },
    "Manage access": {
        "owners": "access.owners",
        "keys": "access.api_keys",
        "signing-keys": "access.signing_keys",
        "sealing-keys": "access.sealing_keys",
        "nats-env": "access.nats_env",
    },
    "Install and run": {
        **dict.fromkeys(("install", "uninstall", "nats-config", "run"), "install.command"),
        "shards": "shards.command",
    },
    "Try it on this machine": {"demo": "local.demo", "dev": "local.dev"},
}
MODULES = {name: module for commands in COMMANDS_BY_JOB.values() for name, module in commands.items()}
WITH_SUBCOMMANDS = (
    "admin",
    "network",
    "contexts",
    "files",
    "template",
    "clusters",
    "owners",
    "keys",
    "signing-keys",
    "sealing-keys",
    "secrets",
    "shards",
    "dev",
)


class _GroupedByJob(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, MODULES))
        for job, names in COMMANDS_BY_JOB.items():
            with formatter.section(job):
                formatter.write_dl(
                    [(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names]
                )


def build_app(names: Iterable[str] = MODULES) -> typer.Typer:
    """Returns the `sandfleet` app with these commands, and imports only their modules."""
    app = typer.Typer(
        cls=_GroupedByJob,
        callback=_options,
        help="Warm sandboxes for AI agents on Kubernetes, claimed over NATS.",
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,  # Its boxes cut long flags short.
        pretty_exceptions_enable=False,  # They would print locals, among them tokens.
    )
    for module, name in {MODULES[name]: name for name in names}.items():
        commands = import_module(f"sandfleet.cli.{module}").app
        app.add_typer(commands, name=name if name in WITH_SUBCOMMANDS else None)
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(version("sandfleet"))
        raise typer.Exit


def _options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass

"""Turns a coroutine that uses the client into a command, with flags made from the client's options."""

from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import typer

from sandfleet.cli.shared import network_flags
from sandfleet.cli.shared.options import NatsUrl, Owner, parse_duration, parse_retention, split, variables
from sandfleet.cli.shared.output import Format
from sandfleet.cli.shared.running import run, with_flags
from sandfleet.client import AsyncClient
from sandfleet.client.options import options_of

_SHORT_FLAGS = {"namespace": ["-n"], "labels": ["-l"], "selector": ["-l"], "env_vars": ["-e"], "env": ["-e"]}


def client_command(work: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Passes `work` a client as its first argument, and closes the client afterwards.

    The command has the other parameters of `work`, a flag for each of its `**options`, --nats-url and
    --owner. If `work` takes an `owner` itself, the client acts as the default owner.
    """
    options, flags = options_of(work), dict[str, Any]()
    for name, declaration in options.items():
        flags |= network_flags.FLAGS if name == "network" else {name: _flag(name, *declaration)}
    takes_owner = "owner" in {*flags, *work.__annotations__}
    flags |= {"nats_url": NatsUrl} if takes_owner else {"owner": Owner, "nats_url": NatsUrl}

    async def with_client(nats_url: str | None, **given: Any) -> None:
        client = AsyncClient(nats_url, owner=None if takes_owner else given.pop("owner"))
        try:
            await work(client, **given)
        finally:
            await client.close()

    def command(**given: Any) -> None:
        for name in given.keys() & _REPEATABLE:
            given[name] = _REPEATABLE[name][2](given[name]) if given[name] else None
        if "network" in options:
            given["network"] = network_flags.rules_in(**{n: given.pop(n) for n in network_flags.FLAGS})
        run(with_client(**given), given.get("output", Format.TABLE))

    return with_flags(command, work, flags)


def _flag(name: str, type_: Any, description: str) -> Any:
    """`after_seconds` becomes `--after DURATION`, and `wait` becomes `--wait/--no-wait`."""
    flag, short = "--" + name.removesuffix("_seconds").replace("_", "-"), _SHORT_FLAGS.get(name, [])
    if name in _REPEATABLE:
        flag, metavar, _ = _REPEATABLE[name]
        return Annotated[list[str] | None, typer.Option(flag, *short, metavar=metavar, help=description)]
    if name.endswith("_seconds"):
        parser = parse_retention if name == "paused_retention_seconds" else parse_duration
        return Annotated[type_, typer.Option(flag, parser=parser, metavar="DURATION", help=description)]
    names = [flag, *short] if short else []
    return Annotated[type_, typer.Option(*names, help=description)]


def pairs(flag: str, entries: list[str]) -> dict[str, str]:
    for entry in entries:
        if "=" not in entry:
            raise typer.BadParameter(f"{entry!r} must be KEY=VALUE", param_hint=flag)
    return {key: value for key, _, value in (entry.partition("=") for entry in entries)}


def _ports(texts: list[str]) -> list[int]:
    try:
        return [int(entry) for entry in split(texts)]
    except ValueError:
        raise typer.BadParameter("each port must be a number", param_hint="--https-port") from None


def _mount(text: str) -> dict[str, object]:
    name, colon, path = text.partition(":")
    if not colon:
        raise typer.BadParameter(f"{text!r} must be NAME:PATH or NAME:PATH:ro", param_hint="--volume")
    return {"pvName": name, "mountPath": path.removesuffix(":ro"), "readOnly": path.endswith(":ro")}


# For each option that holds several values: its flag, the form of one value, and the parser of all.
_REPEATABLE: dict[str, tuple[str, str, Callable[[list[str]], object]]] = {
    # A label's value cannot hold a comma, so a=b,c=d can only mean two, as it does for kubectl.
    "labels": ("--label", "KEY=VALUE,...", lambda texts: pairs("--label", split(texts))),
    "annotations": ("--annotation", "KEY=VALUE", lambda texts: pairs("--annotation", texts)),
    **dict.fromkeys(("env", "env_vars"), ("--env", "NAME[=VALUE]", variables)),
    "dynamic_volumes_mount": ("--volume", "NAME:PATH[:ro]", lambda texts: list(map(_mount, texts))),
    "required_features": ("--required-feature", "NAME,...", split),
    "https_ports": ("--https-port", "PORT,...", _ports),
    "build_args": ("--build-arg", "NAME[=VALUE]", lambda texts: variables(texts, "--build-arg")),
    "tags": ("--tag", "TAG,...", split),
    "clusters": ("--cluster", "NAME,...", split),
}

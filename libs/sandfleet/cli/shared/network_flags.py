"""The flags that make up a sandbox's network rules."""

import contextlib
import json
import re
from typing import Annotated, Any

import typer
import yaml

from sandfleet.cli.shared.options import split
from sandfleet.messages.network import MAX_RULES_BYTES

# Leaves room for comments and indentation.
MAX_FILE_BYTES = 16 * MAX_RULES_BYTES
_HEADER = re.compile(r"([^=:]+)=([^:]+):(.*)", re.DOTALL)


def _entries(flag: str, metavar: str, help_: str) -> Any:
    return Annotated[list[str] | None, typer.Option(flag, metavar=metavar, help=help_)]


FLAGS: dict[str, Any] = {
    "internet": Annotated[
        bool | None,
        typer.Option(help="Whether it reaches what no rule names. Off with --allow, unless --deny is given."),
    ],
    "allow": _entries("--allow", "HOST,...", "Addresses, ranges, domains or *.domains that it may reach."),
    "deny": _entries("--deny", "RANGE,...", "Addresses or ranges that it may not reach, unless allowed."),
    "dns_servers": _entries("--dns-server", "ADDRESS,...", "Name servers to ask for the allowed domains."),
    "headers": _entries(
        "--header", "HOST=NAME:VALUE", "Set on HTTPS requests to HOST. ${e2b.secrets.NAME} is that secret."
    ),
    "network_file": Annotated[
        typer.FileBinaryRead | None,
        typer.Option(metavar="FILE", help="All of its network rules, as YAML or JSON. - is standard input."),
    ],
}


def rules_in(
    internet: bool | None,
    allow: list[str] | None,
    deny: list[str] | None,
    dns_servers: list[str] | None,
    headers: list[str] | None,
    network_file: typer.FileBinaryRead | None,
) -> dict[str, Any] | None:
    """None if no flag is given."""
    if allow and not deny and internet is None:
        internet = False  # Or the list would restrict nothing.
    rules = {
        "allowInternetAccess": internet,
        "allowOut": split(allow) if allow else None,
        "denyOut": split(deny) if deny else None,
        "dnsServers": split(dns_servers) if dns_servers else None,
        "rules": _host_rules(headers) if headers else None,
    }
    given = {name: value for name, value in rules.items() if value is not None}
    if network_file and given:
        raise typer.BadParameter("it has all the rules, so give no other", param_hint="--network-file")
    return _read(network_file) if network_file else given or None


def _host_rules(texts: list[str]) -> dict[str, Any]:
    hosts: dict[str, dict[str, str]] = {}
    for text in texts:
        # No message shows the text, which may hold a key.
        if not (found := _HEADER.fullmatch(text)):
            raise typer.BadParameter("each must be like 'example.com=X-Key: value'", param_hint="--header")
        host, name, value = found.groups()
        headers = hosts.setdefault(host.strip().lower(), {})
        if name in headers:
            raise typer.BadParameter("one host has the same header twice", param_hint="--header")
        headers[name] = value
    return {host: [{"transform": {"headers": headers}}] for host, headers in hosts.items()}


def _parse(data: bytes) -> object:
    with contextlib.suppress(ValueError):  # YAML would refuse the tabs that JSON may have.
        return json.loads(data)
    return yaml.safe_load(data)


def _read(file: typer.FileBinaryRead) -> dict[str, Any]:
    if len(data := file.read(MAX_FILE_BYTES + 1)) > MAX_FILE_BYTES:
        raise typer.BadParameter(f"it is over {MAX_FILE_BYTES >> 20} MiB", param_hint="--network-file")
    try:
        rules = _parse(data)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        # Its own message quotes the line, which may hold a key.
        mark = getattr(error, "problem_mark", None)
        problem = f"line {mark.line + 1} is" if mark else "it is"
        advice = "not YAML or JSON. A wildcard needs quotes"
        raise typer.BadParameter(f"{problem} {advice}", param_hint="--network-file") from None
    if not isinstance(rules, dict):  # An empty file must not open a sandbox.
        raise typer.BadParameter(
            "it must hold an object, such as {allowOut: []}", param_hint="--network-file"
        )
    return rules

"""`sandfleet network`."""

import time
from collections.abc import Iterator, Sequence
from typing import Annotated, TypedDict, Unpack

import typer

from sandfleet.cli.shared.client_command import client_command
from sandfleet.cli.shared.options import ClaimId, Output, SandboxId, split
from sandfleet.cli.shared.output import Format, print_json, print_table, printable, short_duration
from sandfleet.client import AsyncClient, DenialInfo, NetworkRules, SandboxInfo
from sandfleet.client.options import Network
from sandfleet.messages import destinations
from sandfleet.messages.replies import Feature

OWN_SOURCES = ("denyOut", "allowInternetAccess")
BOUNDARY = "boundary"
NAMED_PORTS = (80, 443)
MAX_SUGGESTIONS = 10

app = typer.Typer(help="Show and change what a sandbox may reach.", no_args_is_help=True)


class Rules(TypedDict):
    network: Annotated[Network | None, "All of its rules from now on."]


@app.command()
@client_command
async def show(
    client: AsyncClient, sandbox: SandboxId = None, claim: ClaimId = None, output: Output = Format.TABLE
) -> None:
    """Show a sandbox's network rules. `set --network-file` takes their JSON."""
    _show_rules(await client.get(sandbox, claim=claim), output)


@app.command("set")
@client_command
async def set_rules(
    client: AsyncClient,
    sandbox: SandboxId = None,
    claim: ClaimId = None,
    output: Output = Format.TABLE,
    **options: Unpack[Rules],
) -> None:
    """Replace all of a sandbox's network rules. --internet alone opens it."""
    if (network := options["network"]) is None:
        raise typer.BadParameter("give rules, such as --no-internet or --allow, or --internet to open it")
    if isinstance(network, dict) and network and network.keys() <= {"rules", "dnsServers"}:
        present = (await client.get(sandbox, claim=claim)).network
        if present and (present.denies_all or present.deny_out):
            raise typer.BadParameter(
                "these rules would replace those that close it. Give those again, or --internet to open it"
            )
    _show_rules(await client.update_network(sandbox, claim=claim, network=network), output)


@app.command()
@client_command
async def allow(
    client: AsyncClient,
    words: Annotated[
        list[str],
        typer.Argument(metavar="[SANDBOX] HOST...", help="A sandbox's id, and addresses, ranges or domains."),
    ],
    claim: ClaimId = None,
    output: Output = Format.TABLE,
) -> None:
    """Add to what a sandbox may reach, and keep its other rules."""
    if not (hosts := split(words if claim else words[1:])):
        raise typer.BadParameter("give a sandbox or --claim, and then what to allow", param_hint="HOST")
    found = await client.get(None if claim else words[0], claim=claim)
    rules = found.network or NetworkRules()
    await found.update_network(rules.plain() | {"allowOut": [*(rules.allow_out or ()), *hosts]})
    _show_rules(found, output)


@app.command()
@client_command
async def denials(
    client: AsyncClient, sandbox: SandboxId = None, claim: ClaimId = None, output: Output = Format.TABLE
) -> None:
    """List the connections that a sandbox was denied, the latest first, and say how to allow them."""
    reply = await client.denials(sandbox, claim=claim)
    if output is Format.JSON:
        print_json(reply.plain())
        return
    rows = [(d.destination, d.protocol, d.count, _ago(d), d.source) for d in reply.denials]
    print_table([("DESTINATION", "PROTOCOL", "COUNT", "LAST", "DENIED BY"), *rows])
    if reply.dropped:
        typer.echo(f"{reply.dropped} more were over the firewall's limits, and are not listed.", err=True)
    if reply.denials:
        for line in advice(await client.get(sandbox, claim=claim), reply.denials):
            typer.echo(printable(line), err=True)


def advice(sandbox: SandboxInfo, denied: Sequence[DenialInfo]) -> Iterator[str]:
    rules = sandbox.network or NetworkRules()
    entries = (_entry_for(each, rules) for each in denied if each.source in OWN_SOURCES)
    if wanted := [each for each in dict.fromkeys(entries) if each and each not in (rules.allow_out or ())]:
        yield "The sandbox chose these destinations. Allow those that you trust:"
        yield f"  sandfleet network allow {sandbox.id} {' '.join(wanted[:MAX_SUGGESTIONS])}"
    sources = {each.source for each in denied}
    if BOUNDARY in sources:
        yield "Only an administrator can open the boundary, with the pod keeper's allowed-ranges."
    for policy in sorted(sources - {BOUNDARY, *OWN_SOURCES}):
        yield f"No rule of yours opens what {policy} denies."


def _entry_for(denial: DenialInfo, rules: NetworkRules) -> str | None:
    """The one host or address that would allow it. Never a wildcard or a range, nor text for a shell."""
    has_name = denial.protocol == "dns" or (denial.protocol == "tcp" and denial.port in NAMED_PORTS)
    try:
        if denial.host and has_name and rules.denies_all:
            return None if (name := destinations.domain(denial.host)).startswith("*") else name
        return destinations.address(denial.address or "")
    except ValueError:
        return None


def _ago(denial: DenialInfo) -> str:
    return f"{short_duration(time.time() - denial.last_at.timestamp())} ago"


def _show_rules(sandbox: SandboxInfo, output: Format) -> None:
    rules = sandbox.network or NetworkRules()
    if output is Format.JSON:
        print_json(rules.plain())
        return
    print_table(
        [
            *(("allow", each) for each in rules.allow_out or ()),
            *(("deny", each) for each in rules.deny_out or ()),
            ("the rest", "denied" if rules.denies_all else "allowed, where the administrator allows it"),
            *(("name server", each) for each in rules.dns_servers or ()),
            *(("header", f"{host}={name}: {value}") for host, name, value in rules.headers()),
        ]
    )
    if Feature.FIREWALL not in (sandbox.features or ()):
        typer.echo("This sandbox has no firewall, so it can have no rules.", err=True)

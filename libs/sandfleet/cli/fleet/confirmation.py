"""Says what a command would stop or delete in a member, and asks."""

import sys
from contextlib import suppress
from dataclasses import replace

import typer

from sandfleet.cli.shared.output import fail, printable
from sandfleet.kube import Denied, Json, Kube, NotServed
from sandfleet.kube.resource import PODS, VOLUME_CLAIMS
from sandfleet.resources.fleet.members import Member, is_among, parse_open_to
from sandfleet.resources.fleet.offloading import FOREIGN, KEPT, SELECTED_NODE, Offloading, node_name
from sandfleet.resources.fleet.workloads import UNFINISHED
from sandfleet.resources.names import OFFLOADINGS
from sandfleet.resources.registration import Request

NAMES_SHOWN = 10
_THE_REST = "Claimed sandboxes there are waited for. In the hub, those pods fail and all else stays."


def members_with_mirror(found: Offloading) -> list[str]:
    return sorted(filter(found.holds, found.conditions_by_member))


async def confirm_narrowing(
    hub: Kube, present: Offloading, spec: Json, members: list[Member] | None, *, yes: bool
) -> None:
    """A member that is no longer selected loses the namespace's pods."""
    after = replace(present, spec=present.spec | spec)
    lost = [
        name for name in members_with_mirror(present) if present.condition(name, "Ready")["reason"] != KEPT
    ]
    if spec["clusterSelector"] == present.spec.get("clusterSelector"):
        return
    if members is not None:  # Whoever cannot see them is told of them all.
        lost = [member.name for member in members if member.name in lost and not after.selects(member)]
        if lost and not any(map(after.wants, members)):
            fail(
                f"that selects no member that is open to {present.key.namespace}, so nothing was changed; "
                "to leave them all, use `sandfleet unoffload`"
            )
    if lost and not yes:
        await print_what_stops(hub, present, lost)
        ask_to_proceed()


async def confirm_closing(hub: Kube, request: Request) -> None:
    """`--open-to` replaces the list, so the pods of a namespace that is left out or mistyped stop."""
    name, lost = request.name or request.context or "", list[Offloading]()
    if not (open_to := (request.open_to or "").strip(", ")):
        return
    # Registering says what is wrong with the values, or with the hub.
    with suppress(ValueError, Denied, NotServed):
        patterns = parse_open_to(open_to)
        offloadings = [Offloading.read("", obj) async for obj in hub.items(OFFLOADINGS)]
        there = [found for found in offloadings if found.condition(name, "Ready").get("status") == "True"]
        lost = [found for found in there if not is_among(found.key.namespace, patterns)]
    for found in lost:
        await print_what_stops(hub, found, [name])
    if lost:
        ask_to_proceed()


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


async def print_what_stops(hub: Kube, found: Offloading, members: list[str]) -> None:
    namespace, remote = found.key.namespace, found.status.get("remoteNamespaceName")
    for member in members:
        typer.echo(
            f"In {member}, this ends the offloading of {namespace}; {remote} and its volumes are kept."
        )
        await _print_pods(hub, namespace, member)
    typer.echo(_THE_REST)


async def print_what_is_deleted(hub: Kube, found: Offloading, members: list[str]) -> None:
    namespace, remote = found.key.namespace, found.status.get("remoteNamespaceName")
    ours = [member for member in members if FOREIGN not in found.condition(member, "Ready")["message"]]
    if not ours:
        typer.echo(f"No member has a copy of {namespace}.")
        return
    claims = [
        (claim["metadata"].get("annotations", {}).get(SELECTED_NODE), claim["metadata"]["name"])
        async for claim in hub.items(VOLUME_CLAIMS, namespace)
    ]
    for member in ours:
        typer.echo(
            f"In {member}, this deletes the namespace {remote} and all that is in it, whoever made it."
        )
        await _print_pods(hub, namespace, member)
        if names := [name for node, name in claims if node == node_name(member)]:
            typer.echo(printable(f"  Volumes whose data is lost: {_some_of(names)}"))
    typer.echo(_THE_REST)


async def _print_pods(hub: Kube, namespace: str, member: str) -> None:
    there = f"spec.nodeName={node_name(member)},{UNFINISHED}"
    if names := [pod["metadata"]["name"] async for pod in hub.items(PODS, namespace, fields=there)]:
        typer.echo(printable(f"  Pods that stop: {_some_of(names)}"))


def ask_to_proceed() -> None:
    if not sys.stdin.isatty():
        fail("nothing was changed: add --yes to go ahead")
    typer.confirm("Go ahead?", abort=True)

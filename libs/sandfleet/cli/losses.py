"""Says what a command would delete in a member, and asks."""

import sys
from contextlib import suppress
from dataclasses import replace

import typer

from sandfleet.cli import common
from sandfleet.cli.common import printable
from sandfleet.kube import HUB, Denied, Json, Kube, NotServed
from sandfleet.kube.resource import NAMESPACES, PODS, VOLUME_CLAIMS
from sandfleet.messages.labels import is_subdomain, is_value
from sandfleet.resources.members import Member, parse_open_to
from sandfleet.resources.names import OFFLOADINGS, PEDIA_CLUSTERS
from sandfleet.resources.offloading import (
    DESTINATION_LABEL,
    FOREIGN,
    ORIGIN_LABEL,
    ORIGINAL_NAME_ANNOTATION,
    SELECTED_NODE,
    Offloading,
    node_name,
)
from sandfleet.resources.registration import Request, connect
from sandfleet.resources.registration.contexts import cluster_id
from sandfleet.resources.registration.errors import in_hub, in_member

NAMES_SHOWN = 10


def holders(found: Offloading) -> list[str]:
    return sorted(filter(found.holds, found.conditions_by_member))


async def confirm_narrowing(
    hub: Kube, present: Offloading, spec: Json, members: list[Member] | None, *, yes: bool
) -> None:
    """A member that is no longer selected loses the namespace."""
    after, lost = replace(present, spec=present.spec | spec), holders(present)
    if spec["clusterSelector"] == present.spec.get("clusterSelector"):
        return
    if members is not None:  # Whoever cannot see them is told of them all.
        lost = [member.name for member in members if present.holds(member.name) and not after.selects(member)]
        if lost and not any(map(after.wants, members)):
            common.fail(
                f"that selects no member that is open to {present.key.namespace}, so nothing was changed; "
                "to leave them all, use `sandfleet unoffload`"
            )
    if lost and not yes:
        await say_what_goes(hub, present, lost)
        ask()


async def confirm_closing(hub: Kube, request: Request) -> None:
    """`--open-to` replaces the list, so a namespace that is left out or mistyped loses its mirror."""
    name, lost, left_over = request.name or request.context, list[Offloading](), list[str]()
    open_to = (request.open_to or "").strip(", ")
    if not (open_to or request.sandboxes) or not (is_subdomain(name) and is_value(name)):
        return
    # Registering says what is wrong with the values, or with the hub.
    with suppress(ValueError, Denied, NotServed):
        unregistered = {"metadata": {"name": name, "uid": "", "resourceVersion": 0}}
        member = Member.read(HUB, await hub.get(PEDIA_CLUSTERS, "", name) or unregistered)
        offloadings = [Offloading.read("", obj) async for obj in hub.items(OFFLOADINGS)]
        if open_to:
            member.open_to, member.open_to_problem = parse_open_to(open_to), None
            there = [found for found in offloadings if found.condition(name, "Ready").get("status") == "True"]
            lost = [found for found in there if not member.is_open_to(found.key.namespace)]
        left_over = await _unwanted_mirrors(hub, request, member, offloadings)
    for found in lost:
        await say_what_goes(hub, found, [name])
    if left_over:
        typer.echo(
            printable(
                f"In {name}, this deletes the mirrors that no offloading wants there now, with their "
                f"volumes: {_some_of(left_over)}. To keep one that is selected by a label, add the "
                "cluster without --open-to and --sandboxes, label its PediaCluster, and repeat this."
            )
        )
    if lost or left_over:
        ask()


async def _unwanted_mirrors(
    hub: Kube, request: Request, member: Member, offloadings: list[Offloading]
) -> list[str]:
    """Asked of the member, since `clusters remove` leaves them there and the hub forgets them."""
    with in_hub():
        hub_id = await cluster_id(hub)
    async with await connect(request.kubeconfig, request.context) as kube:
        with in_member(request.context):
            labels = f"{ORIGIN_LABEL},{DESTINATION_LABEL}={member.name}"
            mirrors = [obj["metadata"] async for obj in kube.items(NAMESPACES, labels=labels)]
    # The reflector may have been given another id.
    our_names = {found.status.get("remoteNamespaceName") for found in offloadings}
    known = {found.key.namespace for found in offloadings if found.holds(member.name) or found.wants(member)}
    return [
        meta["name"]
        for meta in mirrors
        if (meta["labels"][ORIGIN_LABEL] == hub_id or meta["name"] in our_names)
        and meta.get("annotations", {}).get(ORIGINAL_NAME_ANNOTATION) not in known
        and "deletionTimestamp" not in meta
    ]


def _some_of(names: list[str]) -> str:
    more = f" and {len(names) - NAMES_SHOWN} more" if len(names) > NAMES_SHOWN else ""
    return ", ".join(names[:NAMES_SHOWN]) + more


async def say_what_goes(hub: Kube, found: Offloading, members: list[str]) -> None:
    namespace, remote = found.key.namespace, found.status.get("remoteNamespaceName")
    ours = [member for member in members if FOREIGN not in found.condition(member, "Ready")["message"]]
    if not ours:
        typer.echo(f"No member has a copy of {namespace}.")
        return
    pods = [
        (pod["spec"].get("nodeName"), pod["metadata"]["name"]) async for pod in hub.items(PODS, namespace)
    ]
    claims = [
        (claim["metadata"].get("annotations", {}).get(SELECTED_NODE), claim["metadata"]["name"])
        async for claim in hub.items(VOLUME_CLAIMS, namespace)
    ]
    for member in ours:
        typer.echo(
            f"In {member}, this deletes the namespace {remote} and all that is in it, whoever made it."
        )
        for what, placed in (("Pods that stop", pods), ("Volumes whose data is lost", claims)):
            if names := [name for node, name in placed if node == node_name(member)]:
                typer.echo(printable(f"  {what}: {_some_of(names)}"))
    typer.echo("Claimed sandboxes there are waited for. In the hub, those pods fail and all else stays.")


def ask() -> None:
    if not sys.stdin.isatty():
        common.fail("nothing was changed: add --yes to go ahead")
    typer.confirm("Go ahead?", abort=True)

"""`sandfleet offload` and `sandfleet unoffload`."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from typing import Annotated

import typer

from sandfleet.cli.fleet import confirmation
from sandfleet.cli.shared.hub import HubContext, Kubeconfig, SystemNamespace, with_hub
from sandfleet.cli.shared.options import Output, duration_option
from sandfleet.cli.shared.output import Format, fail, print_json, print_table
from sandfleet.kube import Denied, Json, Kube, NotFound
from sandfleet.messages.labels import Selector, is_dns_label, quoted
from sandfleet.resources import conditions
from sandfleet.resources.fleet.members import Member
from sandfleet.resources.fleet.offloading import (
    CLUSTER_LABEL,
    DELETE_ANNOTATION,
    MAX_LABEL_CHARS,
    NAME,
    SCHEDULING_ENABLED,
    SYSTEM_REFUSAL,
    TAINT,
    Offloading,
    is_system_namespace,
)
from sandfleet.resources.names import OFFLOADINGS, PEDIA_CLUSTERS, SYSTEM_NAMESPACE

DEFAULT_TIMEOUT_SECONDS = 60
POLL_SECONDS = 0.1

app = typer.Typer()

Namespace = Annotated[str, typer.Argument(help="A namespace of the hub.")]


class Pods(StrEnum):
    LOCAL_AND_REMOTE = "LocalAndRemote"
    REMOTE = "Remote"
    LOCAL = "Local"


@app.command()
def offload(
    namespace: Namespace,
    cluster: Annotated[
        list[str] | None, typer.Option(help="Only these members; repeat it, or use commas.")
    ] = None,
    selector: Annotated[
        str | None,
        typer.Option(
            "--selector", "-l", help="Only members whose PediaCluster has these labels; '' for all."
        ),
    ] = None,
    remote_name: Annotated[
        str | None,
        typer.Option(help="The namespace's name in the members. By default its own with the hub's suffix."),
    ] = None,
    pods: Annotated[
        Pods | None,
        typer.Option(
            case_sensitive=False, help="Where new pods may run: in members, in the hub, or in both."
        ),
    ] = None,
    timeout: Annotated[
        float, duration_option("How long to wait until the offloading is Ready; 0 does not wait.")
    ] = DEFAULT_TIMEOUT_SECONDS,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Do not ask before stopping pods in a member.")
    ] = False,
    kubeconfig: Kubeconfig = None,
    hub_context: HubContext = None,
    system_namespace: SystemNamespace = SYSTEM_NAMESPACE,
    output: Output = Format.TABLE,
) -> None:
    """Mirror a namespace into the members that are open to it. A repeat changes only what it names."""
    _check_name(namespace)
    if is_system_namespace(namespace, system_namespace):
        fail(f"{namespace} {SYSTEM_REFUSAL}")
    if remote_name is not None:
        _check_name(remote_name, "--remote-name")
    names = _member_names(cluster or [])
    spec: Json = {"podOffloadingStrategy": pods.value} if pods else {}
    if cluster or selector is not None:
        spec["clusterSelector"] = _cluster_selector(names, selector or "")
    if remote_name == namespace:
        spec["namespaceMappingStrategy"] = "EnforceSameName"
    elif remote_name is not None:
        spec |= {"namespaceMappingStrategy": "SelectedName", "remoteNamespaceName": remote_name}

    async def put_and_wait(hub: Kube) -> Offloading:
        present = await _read(hub, namespace)
        if present and present.deleting:
            fail(f"{namespace} is being unoffloaded; try again when that is done")
        if "clusterSelector" in spec:
            members = await _members(hub)
            _check_known(names, members, present)
            if present:
                await confirmation.confirm_narrowing(hub, present, spec, members, yes=yes)
        if present:
            written = await hub.patch(OFFLOADINGS, namespace, NAME, {"spec": spec})
        else:
            meta = {"namespace": namespace, "name": NAME}
            obj = {"apiVersion": OFFLOADINGS.api_version, "kind": "NamespaceOffloading", "metadata": meta}
            written = await hub.create(OFFLOADINGS, obj | {"spec": spec})
        found = await _wait(hub, namespace, timeout, _is_settled) if timeout else Offloading.read("", written)
        return found or fail(f"{namespace} was unoffloaded meanwhile")

    found = with_hub(put_and_wait, kubeconfig, hub_context)
    phase = found.status.get("offloadingPhase") if _is_current(found) else None
    if output is Format.JSON:
        print_json({"namespace": namespace, "spec": found.spec, "status": found.status})
    elif timeout:
        _print_members(found)
    if timeout and phase != "Ready":
        fail(_why_not_ready(found, phase, timeout))
    if output is Format.TABLE:
        remote = found.status.get("remoteNamespaceName")
        typer.echo(
            f"{namespace} is offloaded as {remote}." if timeout else f"{namespace} is being offloaded."
        )
        if found.takes_pods and (note := _where_pods_run(found)):
            typer.echo(note)


@app.command()
def unoffload(
    namespace: Namespace,
    cluster: Annotated[
        list[str] | None, typer.Option(help="Delete only the mirrors left in these deselected members.")
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would be deleted.")] = False,
    timeout: Annotated[
        float, duration_option("How long to wait until the mirrors are gone; 0 does not wait.")
    ] = DEFAULT_TIMEOUT_SECONDS,
    kubeconfig: Kubeconfig = None,
    hub_context: HubContext = None,
) -> None:
    """Delete a namespace's mirror in every member, with its pods and volumes, after asking."""
    _check_name(namespace)
    names = _member_names(cluster or [])
    where = f" in {', '.join(names)}" if names else ""

    async def describe(hub: Kube) -> Offloading:
        found = await _read(hub, namespace)
        if not found:
            fail(f"{namespace} is not offloaded")
        _check_kept(found, names)
        await confirmation.print_what_is_deleted(hub, found, names or confirmation.members_with_mirror(found))
        return found

    def is_done(now: Offloading) -> bool:
        return now.uid != found.uid or (bool(names) and not any(map(now.holds, names)))

    async def delete_and_wait(hub: Kube) -> Offloading | None:
        with suppress(NotFound):
            if names:
                asked = {DELETE_ANNOTATION: ",".join(sorted({*found.mirrors_to_delete, *names}))}
                meta = {"uid": found.uid, "annotations": asked}
                await hub.patch(OFFLOADINGS, namespace, NAME, {"metadata": meta})
            else:
                await hub.delete(OFFLOADINGS, namespace, NAME, uid=found.uid)
        return await _wait(hub, namespace, timeout, is_done)

    found = with_hub(describe, kubeconfig, hub_context)
    if dry_run:
        return
    if not yes and not found.deleting:
        confirmation.ask_to_proceed()
    left = with_hub(delete_and_wait, kubeconfig, hub_context)
    if left and not is_done(left) and timeout:
        _print_members(left)
        fail(f"{namespace} is still being unoffloaded{where} after {timeout:g} s, and that goes on")
    typer.echo(f"{namespace} is {'no longer offloaded' if timeout else 'being unoffloaded'}{where}.")


def _where_pods_run(found: Offloading) -> str:
    enabled = conditions.find(found.status, SCHEDULING_ENABLED) if _is_current(found) else {}
    if enabled.get("status") == "False":
        return f"A pod may run in a member if it tolerates the taint {TAINT['key']}: {enabled['message']}."
    where = "only in those members" if found.is_remote_only else "in the hub or in those members"
    return f"Its new pods run {where}." if enabled else ""


def _check_kept(found: Offloading, names: list[str]) -> None:
    for name in names:
        if not found.holds(name):
            there = ", ".join(confirmation.members_with_mirror(found)) or "none"
            fail(f"{found.key.namespace} has no mirror in {quoted(name)}; it has one in: {there}")
        if found.condition(name, "OffloadingRequired")["status"] == "True":
            fail(f"{name} is still selected: first leave it out with `sandfleet offload --cluster`")


def _check_name(namespace: str, hint: str = "NAMESPACE") -> None:
    if not is_dns_label(namespace):
        rule = f"up to {MAX_LABEL_CHARS} of a-z, 0-9 and -"
        raise typer.BadParameter(
            f"{quoted(namespace)} cannot be the name of a namespace: {rule}", param_hint=hint
        )


def _member_names(options: list[str]) -> list[str]:
    names = sorted({name.strip() for text in options for name in text.split(",")} - {""})
    if options and not names:
        raise typer.BadParameter("names no member", param_hint="--cluster")
    return names


async def _members(hub: Kube) -> list[Member] | None:
    """None for a user who may not see them."""
    with suppress(Denied):
        return [Member.read("", obj) async for obj in hub.items(PEDIA_CLUSTERS)]
    return None


def _check_known(names: list[str], members: list[Member] | None, present: Offloading | None) -> None:
    """A mistyped name would take the namespace out of the member that was meant."""
    if members is not None:
        known = [member.name for member in members]
    else:
        known = sorted(present.conditions_by_member) if present and present.status else names
    if unknown := [name for name in names if name not in known]:
        fail(f"there is no member {quoted(unknown[0])}; the members are: {', '.join(known) or 'none'}")


def _cluster_selector(names: list[str], selector: str) -> Json:
    try:
        terms = Selector.parse(selector).terms
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--selector") from None
    expressions: list[Json] = [
        {"key": term.key, "operator": "DoesNotExist" if term.negated else "Exists"}
        if term.values is None
        else {"key": term.key, "operator": "NotIn" if term.negated else "In", "values": sorted(term.values)}
        for term in terms
    ]
    if names:
        expressions.append({"key": CLUSTER_LABEL, "operator": "In", "values": names})
    return {"nodeSelectorTerms": [{"matchExpressions": expressions}] if expressions else []}


async def _read(hub: Kube, namespace: str) -> Offloading | None:
    obj = await hub.get(OFFLOADINGS, namespace, NAME)
    return Offloading.read("", obj) if obj else None


async def _wait(
    hub: Kube, namespace: str, seconds: float, is_done: Callable[[Offloading], bool]
) -> Offloading | None:
    deadline = time.monotonic() + seconds
    while (found := await _read(hub, namespace)) and not is_done(found) and time.monotonic() < deadline:
        await asyncio.sleep(POLL_SECONDS)
    return found


def _is_current(found: Offloading) -> bool:
    return found.status.get("observedGeneration") == found.generation


def _is_settled(found: Offloading) -> bool:
    reasons = [found.condition(member, "Ready").get("reason") for member in found.conditions_by_member]
    return _is_current(found) and "Creating" not in reasons


def _why_not_ready(found: Offloading, phase: str | None, timeout: float) -> str:
    namespace = found.key.namespace
    reasons = {
        found.condition(member, "OffloadingRequired")["reason"] for member in found.conditions_by_member
    }
    if phase is None:
        return f"the reflector has not looked at {namespace} within {timeout:g} s: see `sandfleet status`"
    if phase == "Refused":
        return f"{namespace} {SYSTEM_REFUSAL}; `sandfleet unoffload` removes the offloading"
    if phase == "NoClusterSelected" and reasons == {"ClusterNotSelected"}:
        mend = "`kubectl get pediaclusters --show-labels` shows their labels"
        return f"the selector of {namespace} matches no member; {mend}. The offloading stays, and waits"
    if phase == "NoClusterSelected":
        mend = "an administrator opens one with `sandfleet clusters add --open-to`"
        return f"no member is both selected and open to {namespace}; {mend}. The offloading stays, and waits"
    return f"{namespace} is {phase}. The offloading stays, and is tried again"


def _print_members(found: Offloading) -> None:
    rows: list[tuple[object, ...]] = [("CLUSTER", "STATE", "DETAIL")]
    for member in sorted(found.conditions_by_member):
        shown = found.condition(member, "Ready") or found.condition(member, "OffloadingRequired")
        rows.append((member, shown["reason"], shown.get("message")))
    if len(rows) > 1:
        print_table(rows)

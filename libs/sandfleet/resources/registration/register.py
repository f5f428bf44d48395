"""Registers a member. Everything is checked before anything is written, and a repeat finishes the job."""

from dataclasses import dataclass

from sandfleet.kube import HUB, Json, Kube
from sandfleet.kube.resource import NAMESPACES
from sandfleet.messages.labels import is_subdomain, quoted
from sandfleet.resources.fleet.members import (
    NO_NAMESPACE,
    OPEN_TO_ANNOTATION,
    PRIORITY_ANNOTATION,
    SANDBOXES_FINALIZER,
    SANDBOXES_LABEL,
    parse_open_to,
)
from sandfleet.resources.installation.install import InstallError, install_crds
from sandfleet.resources.names import MAX_CLUSTER_NAME_CHARS, SYSTEM_NAMESPACE
from sandfleet.resources.registration import hub_objects
from sandfleet.resources.registration.account import (
    HOSTED,
    Account,
    offloading_rules,
    reading_rules,
    sandbox_rules,
)
from sandfleet.resources.registration.addresses import overlapping_ranges
from sandfleet.resources.registration.contexts import Endpoint, cluster_id, connect, endpoint_of
from sandfleet.resources.registration.errors import RegistrationError, in_hub, in_member
from sandfleet.resources.registration.sync_list import ANY, DEFAULT_RESOURCES, discover, names_in, resolve
from sandfleet.resources.schemas.cluster_models import parse_resource_list

EVERYTHING = [{"group": ANY, "resources": [ANY]}]


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `sandfleet clusters add`."""

    context: str
    kubeconfig: str | None = None
    name: str | None = None
    """By default the context's."""
    server: str | None = None
    """The member's address as the hub's services reach it; by default the context's."""
    resources: str = DEFAULT_RESOURCES
    all_custom_resources: bool = False
    grant_all_reads: bool = False
    open_to: str | None = None
    """The namespaces that may be offloaded to it, comma-separated. By default those that already may."""
    sandboxes: bool | None = None
    """Whether it hosts pools. By default as it does now."""
    priority: int | None = None
    system_namespace: str = SYSTEM_NAMESPACE


@dataclass(frozen=True, kw_only=True)
class Registered:
    """What a registration has set up."""

    name: str
    endpoint: Endpoint
    account: str
    resources: list[str]
    reads_everything: bool
    open_to: str | None = None
    """Unless None, the account may write."""
    sandboxes: str | None = None
    """The value of its label, if it has one."""
    overlap: str | None = None
    """A range of its pod addresses that the hub uses too."""


async def register(hub: Kube, request: Request) -> Registered:
    name = _checked_name(request)
    wanted = _parsed_resources(request)
    open_to = _checked_open_to(request)
    endpoint = endpoint_of(request.kubeconfig, request.context, request.server)
    cluster = hub_objects.pedia_cluster(name)
    secret = hub_objects.credentials_secret(name, request.system_namespace)

    async with await connect(request.kubeconfig, request.context) as member:
        with in_member(request.context):
            member_id = await cluster_id(member)
        with in_hub():
            hub_id = await cluster_id(hub)
            if member_id == hub_id:
                raise RegistrationError(
                    f"the context {request.context} is the hub itself, which cannot be its own member. "
                    "If the hub is another cluster, name it with --hub-context"
                )
            present = await cluster.read(hub)
            await secret.read(hub)
            await hub.call("GET", NAMESPACES.path("", request.system_namespace))
        if present:
            _refuse_another_member(present, member_id, endpoint)
            # Closing a member stops its offloaded pods, so leaving the option out must not do that.
            open_to = open_to or present["metadata"].get("annotations", {}).get(OPEN_TO_ANNOTATION)
        sandboxes = _sandboxes_label(request, present)
        open_to = open_to or (NO_NAMESPACE if sandboxes else None)
        with in_member(request.context):
            overlap = await overlapping_ranges(member, hub) if request.sandboxes else None
            if request.sandboxes:
                await _install_hosted_kinds(member)
            catalogue = await discover(member)
            entries = resolve(wanted, catalogue)
            reads_everything = (
                request.grant_all_reads or request.all_custom_resources or entries == EVERYTHING
            )
            account = Account(name, hub_id)
            rules = reading_rules(EVERYTHING if reads_everything else entries, catalogue)
            rules += offloading_rules() if open_to else []
            token = await account.create(member, rules + sandbox_rules() if sandboxes else rules)

    data = hub_objects.secret_data(endpoint, token)
    spec = hub_objects.connection_spec(endpoint, secret, data) | {
        "syncResources": entries,
        "syncAllCustomResources": request.all_custom_resources or None,
    }
    with in_hub():
        # The Secret first, so that cluster-synchro never finds it missing. Its owner has a UID only later.
        await secret.write(hub, {"data": data}, ownerReferences=hub_objects.owner_references(present))
        annotations = {hub_objects.MEMBER_ID_ANNOTATION: member_id, OPEN_TO_ANNOTATION: open_to}
        if request.priority is not None:
            annotations[PRIORITY_ANNOTATION] = str(request.priority)
        written = await cluster.write(
            hub, {"spec": spec}, {SANDBOXES_LABEL: sandboxes}, annotations=annotations
        )
        await secret.write(hub, {"data": data}, ownerReferences=hub_objects.owner_references(written))
    return Registered(
        name=name,
        endpoint=endpoint,
        account=str(account.service_account),
        resources=names_in(entries),
        reads_everything=reads_everything,
        open_to=open_to,
        sandboxes=sandboxes,
        overlap=overlap,
    )


def _sandboxes_label(request: Request, present: Json | None) -> str | None:
    """One that stops hosting keeps the label and the rights, since its sandboxes must still be served."""
    meta = present["metadata"] if present else {}
    draining = "false" if SANDBOXES_FINALIZER in meta.get("finalizers", ()) else None
    before: str | None = meta.get("labels", {}).get(SANDBOXES_LABEL, draining)
    if request.sandboxes is None:
        return before
    return "true" if request.sandboxes else before and "false"


async def _install_hosted_kinds(member: Kube) -> None:
    try:
        await install_crds(member, HOSTED)
    except InstallError as error:
        raise RegistrationError(f"in the member: {error}") from None


def _checked_name(request: Request) -> str:
    name = request.context if request.name is None else request.name
    if name == HUB:
        problem = "is reserved for the hub"
    elif len(name) > MAX_CLUSTER_NAME_CHARS:
        problem = f"is longer than {MAX_CLUSTER_NAME_CHARS} characters"
    elif not is_subdomain(name):
        problem = "must be of a-z, 0-9, - and ., with a letter or digit at each end"
    else:
        return name
    raise RegistrationError(f"the cluster name {quoted(name)} {problem}; choose another with --name")


def _checked_open_to(request: Request) -> str | None:
    if request.open_to is None:
        return None
    if not request.open_to.strip(", "):
        raise RegistrationError(f"--open-to names no namespace; to close the member, give {NO_NAMESPACE}")
    try:
        return ",".join(parse_open_to(request.open_to)) or NO_NAMESPACE
    except ValueError as error:
        raise RegistrationError(f"--open-to: {error}") from None


def _parsed_resources(request: Request) -> list[Json]:
    try:
        entries = parse_resource_list(request.resources)
    except ValueError as error:
        raise RegistrationError(f"--resources: {error}") from None
    if not entries and not request.all_custom_resources:
        raise RegistrationError("--resources names nothing to sync")
    return entries


def _refuse_another_member(present: Json, member_id: str, endpoint: Endpoint) -> None:
    """A member may move to a new address, or be rebuilt at its old one."""
    server = present["spec"].get("apiserver")
    if hub_objects.recorded_member_id(present) != member_id and server != endpoint.server:
        raise RegistrationError(
            f"{present['metadata']['name']} is already the name of another cluster; "
            "remove that first, or choose another --name"
        )

"""What an administrator asks of a registration, and the checks of that which need no cluster."""

from dataclasses import dataclass

from sandfleet.kube import HUB, Json
from sandfleet.messages.labels import is_subdomain, quoted
from sandfleet.resources.fleet.members import (
    NO_NAMESPACE,
    SANDBOXES_FINALIZER,
    SANDBOXES_LABEL,
    parse_open_to,
)
from sandfleet.resources.names import MAX_CLUSTER_NAME_CHARS, SYSTEM_NAMESPACE
from sandfleet.resources.registration.errors import RegistrationError
from sandfleet.resources.registration.sync_list import DEFAULT_RESOURCES
from sandfleet.resources.schemas.cluster_models import parse_resource_list


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options of `sandfleet clusters add`."""

    context: str | None = None
    """Only a member that is given a manifest has none."""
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
    connector: str | None = None
    """The hub's host and port as the member sees it. By default, this and the next four stay as they are."""
    direct_api: bool | None = None
    connector_image: str | None = None
    connector_pull_secret: str | None = None
    connector_proxy: str | None = None
    """The host and port at which the hub's services reach the connector-server."""
    no_connector: bool = False
    system_namespace: str = SYSTEM_NAMESPACE


def checked_name(request: Request) -> str:
    name = request.context if request.name is None else request.name
    if name is None:
        raise RegistrationError("give the member a name with --name")
    if name == HUB:
        problem = "is reserved for the hub"
    elif len(name) > MAX_CLUSTER_NAME_CHARS:
        problem = f"is longer than {MAX_CLUSTER_NAME_CHARS} characters"
    elif not is_subdomain(name):
        problem = "must be of a-z, 0-9, - and ., with a letter or digit at each end"
    else:
        return name
    raise RegistrationError(f"the cluster name {quoted(name)} {problem}; choose another with --name")


def checked_open_to(request: Request) -> str | None:
    if request.open_to is None:
        return None
    if not request.open_to.strip(", "):
        raise RegistrationError(f"--open-to names no namespace; to close the member, give {NO_NAMESPACE}")
    try:
        return ",".join(parse_open_to(request.open_to)) or NO_NAMESPACE
    except ValueError as error:
        raise RegistrationError(f"--open-to: {error}") from None


def parsed_resources(request: Request) -> list[Json]:
    try:
        entries = parse_resource_list(request.resources)
    except ValueError as error:
        raise RegistrationError(f"--resources: {error}") from None
    if not entries and not request.all_custom_resources:
        raise RegistrationError("--resources names nothing to sync")
    return entries


def sandboxes_label(request: Request, present: Json | None) -> str | None:
    """One that stops hosting keeps the label and the rights, since its sandboxes must still be served."""
    meta = present["metadata"] if present else {}
    draining = "false" if SANDBOXES_FINALIZER in meta.get("finalizers", ()) else None
    before: str | None = meta.get("labels", {}).get(SANDBOXES_LABEL, draining)
    if request.sandboxes is None:
        return before
    return "true" if request.sandboxes else before and "false"

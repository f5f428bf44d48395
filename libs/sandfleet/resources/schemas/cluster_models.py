"""The fields of PediaCluster and ClusterSyncResources, which are Clusterpedia's."""

from datetime import datetime
from typing import Annotated, Any

from pydantic import Field

from sandfleet.messages.base import Model
from sandfleet.messages.labels import is_subdomain, quoted
from sandfleet.resources.schemas.sandbox_models import Condition

# Not the format `byte`, under which the API server refuses an empty field and quotes a bad one.
Base64 = str
Name = Annotated[str, Field(max_length=253)]


class GroupResources(Model):
    group: Name
    """The API group: empty for the core group, or * for everything if cluster-synchro allows that."""
    resources: list[Name] = Field(min_length=1, max_length=1000)
    """The resources' singular or plural names, in any case, or * for the whole group."""
    versions: list[Name] | None = Field(default=None, max_length=32)
    """The versions of a custom resource to sync, or * for all. By default the first three served."""
    events_involved_resources: list[Name] | None = None
    """A field of Clusterpedia that Sandfleet accepts and ignores."""


class ClusterSyncResourcesSpec(Model):
    sync_resources: list[GroupResources] = Field(max_length=1000)
    """The resources to store in the inventory, by API group."""


class SecretKey(Model):
    name: Name
    """The name of a Secret in the hub's system namespace."""
    key: Name
    """The key in that Secret."""


class AuthenticationFrom(Model):
    kubeconfig: SecretKey | None = None
    """Where to read `kubeconfig`."""
    ca: SecretKey | None = None
    """Where to read `caData`."""
    cert: SecretKey | None = None
    """Where to read `certData`."""
    key: SecretKey | None = None
    """Where to read `keyData`."""
    token: SecretKey | None = None
    """Where to read `tokenData`."""


class PediaClusterSpec(ClusterSyncResourcesSpec):
    kubeconfig: Base64 | None = None
    """A kubeconfig with inline credentials, in base64, in place of the other connection fields."""
    apiserver: Annotated[str, Field(max_length=2048)] | None = None
    """The URL of the member's API server."""
    ca_data: Base64 | None = None
    """The authorities to trust, in base64. By default the system's."""
    token_data: Base64 | None = None
    """A bearer token, in base64."""
    cert_data: Base64 | None = None
    """A client certificate, in base64."""
    key_data: Base64 | None = None
    """The client certificate's key, in base64."""
    authentication_from: AuthenticationFrom | None = None
    """The Secrets from which to read the credentials that are not given inline."""
    insecure_skip_tls_verify: bool | None = Field(default=None, alias="insecureSkipTLSVerify")
    """Trust any certificate, and allow http://."""
    sync_resources_ref_name: Name | None = None
    """The name of a ClusterSyncResources whose entries are added to `syncResources`."""
    sync_all_custom_resources: bool | None = None
    """Also sync every custom resource, in every version."""
    sharding_name: str | None = None
    """Assigns the member to the watcher and cluster-synchro with this --sharding-name, once they have run."""


class SyncCondition(Model):
    version: str
    """The API version that is synced."""
    status: str
    """Pending, Syncing, Error or Stop."""
    reason: str | None = None
    """The cause, as one word for programs."""
    message: str | None = None
    """The details, for people."""
    initial_list_phase: bool | None = None
    """True until all of its objects have been stored once."""
    lag_seconds: int | None = None
    """How far the inventory is behind the cluster, rounded down to 0, 5, 10, 20 and so on."""
    last_transition_time: datetime
    """When `status` last changed."""


class ResourceStatus(Model):
    name: str
    """The resource's plural."""
    kind: str
    """The resource's kind."""
    namespaced: bool
    """Whether its objects are in namespaces."""
    sync_conditions: list[SyncCondition]
    """The state of each version."""


class GroupStatus(Model):
    group: str
    """The API group. Empty for the core group."""
    resources: list[ResourceStatus]
    """The group's synced resources."""


class ConnectorStatus(Model):
    links: int
    """How many of its links to the hub take new connections."""
    certificates: list[str]
    """The fingerprints of the certificates that its links use, also links that are draining."""


class PediaClusterStatus(Model):
    observed_generation: int | None = None
    """The `metadata.generation` that this status describes."""
    apiserver: str | None = None
    """The URL of the API server in use."""
    version: str | None = None
    """The member's Kubernetes version."""
    sharding_name: str | None = None
    """The --sharding-name of the cluster-synchro that wrote this status."""
    connection_revision: str | None = None
    """The revision of the credentials, if they are usable. A change makes services read them again."""
    connector: ConnectorStatus | None = None
    """Set if the member has a connector."""
    conditions: list[Condition] | None = None
    """The latest observations of its state."""
    sync_resources: list[GroupStatus] | None = None
    """The state of each synced resource, by API group."""


def parse_resource_list(text: str) -> list[dict[str, Any]]:
    """`syncResources` from names as kubectl takes them: `pods,deployments.apps,*.batch`, or `*.*` for all."""
    by_group: dict[str, list[str]] = {}
    for entry in filter(None, (part.strip().lower() for part in text.split(","))):
        resource, _, group = entry.partition(".")
        if not all(part == "*" or is_subdomain(part) for part in (resource, group or "*")):
            raise ValueError(f"{quoted(entry)} must be like pods, deployments.apps or *.batch")
        if resource not in by_group.setdefault(group, []):
            by_group[group].append(resource)
    return [{"group": group, "resources": resources} for group, resources in by_group.items()]

"""Whether a context leads to the cluster that was registered under a name."""

from sandfleet.kube import Json, Kube
from sandfleet.resources.registration.connector_objects import Connector
from sandfleet.resources.registration.connector_setup import Setup
from sandfleet.resources.registration.hub_objects import recorded_member_id


async def is_another_member(cluster: Json, member: Kube, member_id: str, connector: Connector) -> bool:
    """A member that was given a manifest has no recorded id, and is known by having the connector."""
    if recorded := recorded_member_id(cluster):
        return recorded != member_id
    return Setup.read(cluster) is not None and await connector.service_account.read(member) is None

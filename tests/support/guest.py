"""A further registration of member-2, under a name of the test's own."""

import secrets
from contextlib import asynccontextmanager, suppress

import yaml

from sandfleet.kube.resource import ACCESS_REVIEWS, SECRETS
from sandfleet.resources.names import PEDIA_CLUSTERS, SYSTEM_NAMESPACE
from sandfleet.resources.registration import (
    RegistrationError,
    Request,
    register,
    unregister,
)
from sandfleet.resources.registration.account import Account
from sandfleet.resources.registration.connector_objects import Connector
from sandfleet.resources.registration.contexts import cluster_id
from tests.support.world import FLEET_MEMBERS, name_of

ARN = "arn:aws:eks:eu-west-1:123456789012:cluster/prod"


class Guest:
    """A further registration of member-2, and a kubeconfig that a test may edit."""

    def __init__(self, fleet, directory, hub_id):
        self.fleet = fleet
        self.member = fleet.members["member-2"]
        self.name = f"guest-{secrets.token_hex(3)}"
        self.account = Account(self.name, hub_id)
        self.connector = Connector(self.name, hub_id)
        self.kubeconfig = directory / "kubeconfig"
        self.config = yaml.safe_load(fleet.stack.kubeconfig.read_text())
        self.cluster, self.user = (
            next(entry[kind] for entry in self.config[f"{kind}s"] if entry["name"] == "member-2")
            for kind in ("cluster", "user")
        )
        self.config["contexts"].append({"name": ARN, "context": {"cluster": "member-2", "user": "member-2"}})

    def saved(self):
        self.kubeconfig.write_text(yaml.safe_dump(self.config))
        return str(self.kubeconfig)

    async def register(self, **changes):
        fields = {"context": ARN, "name": self.name, "resources": "ns", "kubeconfig": self.saved()}
        return await register(self.fleet.kube, Request(**fields | changes))

    async def command(self, *arguments, expect=0):
        """All that it printed."""
        return "".join(
            await self.fleet.outputs(
                "sandfleet", "clusters", *arguments, "--kubeconfig", self.saved(), expect=expect
            )
        )

    async def pedia_cluster(self):
        return await self.fleet.kube.get(PEDIA_CLUSTERS, "", self.name)

    async def secret(self):
        return await self.fleet.kube.get(SECRETS, SYSTEM_NAMESPACE, f"sandfleet-cluster-{self.name}")

    async def in_member(self):
        objects = (*self.account.objects, *self.connector.objects, self.connector.relay_secret)
        found = [await self.member.get(o.resource, o.namespace, o.name) for o in objects]
        return [obj for obj in found if obj]

    async def may(self, verb, resource, group="", subresource="", account=None):
        spec = {
            "user": f"system:serviceaccount:{SYSTEM_NAMESPACE}:{account or self.account.name}",
            "resourceAttributes": {
                "verb": verb,
                "group": group,
                "resource": resource,
                "subresource": subresource,
            },
        }
        review = await self.member.create(ACCESS_REVIEWS, {"metadata": {}, "spec": spec})
        return review["status"]["allowed"]


@asynccontextmanager
async def temporary_guest(fleet, directory):
    """It is removed afterwards."""
    guest = Guest(fleet, directory, await cluster_id(fleet.kube))
    yield guest
    with suppress(RegistrationError):  # Nothing may be left to remove.
        kubeconfig = str(fleet.stack.kubeconfig)
        await unregister(
            fleet.kube, guest.name, seconds=60, confirm=print, context="member-2", kubeconfig=kubeconfig
        )
    assert [name_of(obj) async for obj in fleet.kube.items(PEDIA_CLUSTERS)] == list(FLEET_MEMBERS)

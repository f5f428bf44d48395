"""PediaClusters of a test's own, beside the registered members, and what search says of them."""

import base64
import json
import secrets

import yaml

from sandfleet.bus.streams import stream_names
from sandfleet.kube import Kube, KubeError, Resource
from sandfleet.kube.resource import SECRETS
from sandfleet.resources.names import PEDIA_CLUSTERS, SYNC_RESOURCES, SYSTEM_NAMESPACE
from sandfleet.runtime.tasks import for_each
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition

CONFIG_MAPS = Resource("", "v1", "configmaps")
ONLY_CONFIG_MAPS = [{"group": "", "resources": ["configmaps"]}]
MINE = {"made-by": "test"}


def b64(data):
    return base64.b64encode(data.encode() if isinstance(data, str) else data).decode()


class Clusters:
    def __init__(self, fleet):
        self.fleet = fleet
        self.name = f"extra-{secrets.token_hex(3)}"
        self.namespace = fleet.namespace

    async def __aenter__(self):
        self.search = await Kube.connect(str(self.fleet.stack.kubeconfig), "search")
        for member in self.fleet.members.values():
            await member.create(Resource("", "v1", "namespaces"), {"metadata": {"name": self.namespace}})
        return self

    async def __aexit__(self, *_):
        await self.search.close()
        await self.fleet.restore()
        query = {"labelSelector": "made-by=test"}
        for resource in (PEDIA_CLUSTERS, SYNC_RESOURCES):
            await self.fleet.kube.call("DELETE", resource.path(), query=query)
        await eventually_equal(self._mine, [])

    async def _mine(self):
        return [obj async for obj in self.fleet.kube.items(PEDIA_CLUSTERS, labels="made-by=test")]

    def access(self, member="member-1"):
        """The server, certificate authority and administrator's token."""
        config = yaml.safe_load((self.fleet.stack.directory / "clusters" / member / "kubeconfig").read_text())
        cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
        authority = self.fleet.stack.directory / cluster["certificate-authority"]
        return cluster["server"], authority.read_text(), user["token"]

    def kubeconfig(self, member="member-1", **user):
        server, authority, token = self.access(member)
        return yaml.safe_dump(
            {
                "current-context": "it",
                "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
                "clusters": [
                    {
                        "name": "it",
                        "cluster": {"server": server, "certificate-authority-data": b64(authority)},
                    }
                ],
                "users": [{"name": "it", "user": user or {"token": token}}],
            }
        )

    async def apply(self, name=None, **spec):
        if not spec.keys() & {"apiserver", "authenticationFrom", "kubeconfig"}:
            spec["kubeconfig"] = b64(self.kubeconfig())
        return await self._apply(
            PEDIA_CLUSTERS, "PediaCluster", name, {"syncResources": ONLY_CONFIG_MAPS} | spec
        )

    async def apply_list(self, entries):
        await self._apply(SYNC_RESOURCES, "ClusterSyncResources", None, {"syncResources": entries})

    async def _apply(self, resource, kind, name, spec):
        meta = {"name": name or self.name, "labels": MINE}
        obj = {"apiVersion": resource.api_version, "kind": kind, "metadata": meta, "spec": spec}
        return await self.fleet.kube.apply(resource, obj)

    async def apply_secret(self, **data):
        data = {key: b64(value) for key, value in data.items()}
        await self.fleet.apply(SECRETS, "Secret", self.name, SYSTEM_NAMESPACE, data=data)

    async def get(self, name=None):
        return await self.fleet.kube.get(PEDIA_CLUSTERS, "", name or self.name)

    async def wait_for(self, type_, reason, name=None, message=""):
        async def reached():
            cluster = await self.get(name)
            found = condition(cluster, type_)
            assert found.get("observedGeneration") == cluster["metadata"]["generation"], cluster.get("status")
            assert (found["reason"], message in found["message"]) == (reason, True), found
            return cluster

        return await eventually(reached)

    async def synced(self, name=None):
        return await self.wait_for("ResourcesSynced", "Synced", name)

    async def put(self, *names, member="member-1", value="1"):
        async def apply(name):
            meta = {"name": name, "namespace": self.namespace}
            obj = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": meta, "data": {"value": value}}
            await self.fleet.members[member].apply(CONFIG_MAPS, obj)

        await for_each(names, apply, at_once=16)

    async def drop(self, name, member="member-1"):
        await self.fleet.members[member].call("DELETE", CONFIG_MAPS.path(self.namespace, name))

    async def found(self, cluster=None):
        """The values of this test's ConfigMaps by name, or the status with which search refuses."""
        try:
            path = f"/clusters/{cluster or self.name}{CONFIG_MAPS.path(self.namespace)}"
            items = (await self.search.call("GET", path))["items"]
        except KubeError as error:
            return error.status
        return {
            obj["metadata"]["name"]: obj["data"]["value"] for obj in items if "value" in obj.get("data", {})
        }

    async def wait_until_found(self, expected, cluster=None):
        await eventually_equal(lambda: self.found(cluster), expected)

    async def has_stream(self, name=None):
        return f"SANDFLEET_OBJECTS_{name or self.name}" in await stream_names(self.fleet.bus)

    async def events(self, name=None):
        """The type and reason of each of cluster-synchro's events about the cluster."""
        stored = await self.fleet.stored("SANDFLEET_EVENTS", "sandfleet.events._.cluster-synchro.*")
        events = [
            (delivery.subject.rpartition(".")[2], json.loads(delivery.body)["data"]) for delivery in stored
        ]
        return [
            (kind, data.get("reason")) for kind, data in events if data.get("cluster") == (name or self.name)
        ]

    async def wait_for_event(self, kind, reason=None, name=None):
        async def happened():
            return (kind, reason) in await self.events(name)

        await eventually(happened)


def resource_states(cluster):
    return {
        (resource["name"], state["version"]): state
        for group in cluster["status"].get("syncResources", ())
        for resource in group["resources"]
        for state in resource["syncConditions"]
    }

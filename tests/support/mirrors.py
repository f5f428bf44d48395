"""A namespace of the hub, and its mirror in a member."""

import json

from sandfleet.kube import Resource
from sandfleet.kube.resource import EVENTS, PODS
from sandfleet.resources.names import OFFLOADINGS, PEDIA_CLUSTERS
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition, pod_template

DEPLOYMENTS = Resource("apps", "v1", "deployments")
MEMBER = "member-1"
SKIP = {"liqo.io/skip-reflection": "true"}
ALLOW = {"liqo.io/allow-reflection": "true"}
TOLERATION = {"key": "virtual-node.liqo.io/not-allowed", "operator": "Exists", "effect": "NoExecute"}


def only(*members):
    in_members = {"key": "liqo.io/remote-cluster-id", "operator": "In", "values": list(members)}
    return {"nodeSelectorTerms": [{"matchExpressions": [in_members]}]}


def remote_pod(member=MEMBER, spec=None, **container):
    """A pod template that the scheduler places in the member."""
    placed = {"tolerations": [TOLERATION], "nodeSelector": {"liqo.io/remote-cluster-id": member}}
    return {
        "spec": pod_template(**container)["spec"]
        | placed
        | {"terminationGracePeriodSeconds": 1}
        | (spec or {})
    }


def uid_of(obj):
    return obj["metadata"]["uid"]


def version_of(obj):
    return obj["metadata"]["resourceVersion"]


class Mirror:
    def __init__(self, fleet, namespace=None):
        self.fleet = fleet
        self.namespace = namespace or fleet.namespace
        self.hub, self.member = fleet.kube, fleet.members[MEMBER]
        self.remote = None

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.fleet.restore()
        for resource in (DEPLOYMENTS, OFFLOADINGS):
            await self.hub.call("DELETE", resource.path(self.namespace))

    async def apply_offloading(self, **spec):
        spec = {"clusterSelector": only(MEMBER)} | spec
        return await self.fleet.apply(
            OFFLOADINGS, "NamespaceOffloading", "offloading", self.namespace, spec=spec
        )

    async def allow_name(self, name, member=MEMBER):
        allowed = {"metadata": {"annotations": {"sandfleet.io/remote-names": f"other-*, {name}"}}}
        await self.fleet.kube.patch(PEDIA_CLUSTERS, "", member, allowed)

    async def offload(self, **spec):
        await self.apply_offloading(**spec)
        self.remote = (await self.wait_for_phase("Ready"))["remoteNamespaceName"]

    async def offloading(self):
        return await self.hub.get(OFFLOADINGS, self.namespace, "offloading")

    async def wait_for_phase(self, phase):
        async def reached():
            found = await self.offloading()
            status = found.get("status", {})
            now = (status.get("observedGeneration"), status.get("offloadingPhase"))
            assert now == (found["metadata"]["generation"], phase), status
            return status

        return await eventually(reached)

    async def put(self, resource, kind, name, *, annotations=None, labels=None, **fields):
        metadata = {"annotations": annotations or {}, "labels": labels or {}}
        return await self.fleet.apply(resource, kind, name, self.namespace, metadata, **fields)

    async def put_in_member(self, resource, kind, name, **fields):
        metadata = {"namespace": self.remote, "name": name}
        obj = {"apiVersion": resource.api_version, "kind": kind, "metadata": metadata, **fields}
        return await self.member.create(resource, obj)

    async def source(self, resource, name):
        return await self.hub.get(resource, self.namespace, name)

    async def copy(self, resource, name):
        return await self.member.get(resource, self.remote, name)

    async def wait_for_copy(self, resource, name, holds=lambda _: True):
        return await until(lambda: self.copy(resource, name), holds)

    async def wait_for_source(self, resource, name, holds):
        return await until(lambda: self.source(resource, name), holds)

    async def wait_for_no_copy(self, resource, name):
        await eventually_equal(lambda: self.copy(resource, name), None)

    async def delete_copy(self, resource, name):
        await self.member.call("DELETE", resource.path(self.remote, name))

    async def run_pod(self, name="pod", *, annotations=None, spec=None, **container):
        await self.put(PODS, "Pod", name, annotations=annotations, **remote_pod(spec=spec, **container))
        return await self.wait_until_ready(name)

    async def wait_until_ready(self, name="pod", ready="True"):
        return await self.wait_for_source(PODS, name, lambda pod: condition(pod).get("status") == ready)

    async def told(self, about):
        """The type and message of each of the reflector's events about an object, such as Pod/web."""
        stored = await self.fleet.stored("SANDFLEET_EVENTS", "sandfleet.events._.reflector.*")
        events = [(each.subject.rpartition(".")[2], json.loads(each.body)["data"]) for each in stored]
        return [
            (type_, data["message"])
            for type_, data in events
            if (data.get("namespace"), data.get("object")) == (self.namespace, about)
        ]

    async def wait_until_told(self, about, type_, text=""):
        await until(lambda: self.told(about), lambda told: any(t == type_ and text in m for t, m in told))

    async def wait_for_event(self, name, reason, text=""):
        """A Kubernetes Event in the hub."""

        async def found():
            fields = f"involvedObject.name={name},reason={reason}"
            return [
                e async for e in self.hub.items(EVENTS, self.namespace, fields=fields) if text in e["message"]
            ]

        return (await eventually(found))[0]

    async def settle(self):
        """Returns once the reflector has dealt with all that it has heard of."""

        async def is_idle():
            [status] = await self.fleet.status("reflector")
            assert all(cache.fresh for cache in status.caches), [c for c in status.caches if not c.fresh]
            return status.leader and not status.waiting_for and not status.queued

        await eventually(lambda: self.fleet.is_ready("reflector"))
        await eventually(is_idle)


async def until(read, holds):
    async def probe():
        found = await read()
        try:
            assert found and holds(found), found
        except KeyError as error:  # A controller has yet to write that field.
            raise AssertionError(f"no {error} in {found}") from error
        return found

    return await eventually(probe)

"""One pool in the hub and its members."""

import contextlib

import yaml

from sandfleet.resources.names import PEDIA_CLUSTERS, SANDBOX_SETS, SANDBOXES
from sandfleet.resources.registration import wait_for_conditions
from tests.support.mirrors import ALLOW, Mirror, only
from tests.support.proxy import ApiProxy
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import pod_template


class FleetPool(Mirror):
    def __init__(self, fleet):
        super().__init__(fleet)
        self.kubes = {"hub": fleet.kube, **fleet.members}
        self._annotated = set()

    async def __aenter__(self):
        await self.offload(clusterSelector=only(*self.fleet.members))
        return self

    async def __aexit__(self, *_):
        await self.fleet.restore()
        for member, key in self._annotated:
            await self.annotate_member(member, key, None)
        await self.fleet.kube.call("DELETE", SANDBOX_SETS.path(self.namespace))
        await super().__aexit__()
        for member in self.fleet.members.values():
            for resource in (SANDBOX_SETS, SANDBOXES):
                await member.call("DELETE", resource.path(self.remote))

    def undo_annotation(self, member, key):
        """When the test ends."""
        self._annotated.add((member, key))

    @contextlib.asynccontextmanager
    async def behind_a_relay(self, member, directory):
        """All the services then reach the member through it."""

        async def point_at(server):
            await self.hub.patch(PEDIA_CLUSTERS, "", member, {"spec": {"apiserver": server}})
            await wait_for_conditions(self.hub, member, ["Ready"], 60)

        async with ApiProxy(
            self.fleet.stack.directory / "clusters" / member / "kubeconfig", directory
        ) as relay:
            await point_at(yaml.safe_load(relay.kubeconfig.read_text())["clusters"][0]["cluster"]["server"])
            try:
                yield relay
            finally:
                relay.replies_flow.set()
                await point_at(self.kubes[member].server)

    async def label(self, member, hosts):
        labels = {"sandfleet.io/sandboxes": hosts}
        await self.hub.patch(PEDIA_CLUSTERS, "", member, {"metadata": {"labels": labels}})

    @contextlib.asynccontextmanager
    async def labelled(self, member, hosts):
        try:
            await self.label(member, hosts)
            yield
        finally:
            await self.label(member, "true")

    async def annotate_member(self, member, key, value):
        self.undo_annotation(member, key)
        await self.hub.patch(PEDIA_CLUSTERS, "", member, {"metadata": {"annotations": {key: value}}})

    async def apply(self, replicas, sizes=None, annotations=ALLOW, **spec):
        annotations = annotations | ({"sandfleet.io/replicas": sizes} if sizes else {})
        spec = {
            "replicas": replicas,
            **({} if "templateRef" in spec else {"template": pod_template()}),
            **spec,
        }
        await self.put(SANDBOX_SETS, "SandboxSet", "pool", annotations=annotations, spec=spec)

    async def rows(self):
        return {pool.cluster: pool for pool in await self.fleet.client.pools(self.namespace)}

    async def wait_for_stock(self, *counts, seconds=60):
        async def stock():
            return {cluster: pool.available for cluster, pool in (await self.rows()).items()}

        await eventually_equal(stock, dict(zip(self.kubes, counts, strict=False)), seconds)

    async def wait_for_problem(self, cluster, reason):
        async def has_it():
            rows = await self.rows()
            assert cluster in rows, rows
            problem = rows[cluster].problem or ""
            assert problem.startswith(reason) if reason else not problem, problem
            return True

        await eventually(has_it)

    async def locks(self):
        """Claim id to the cluster and name of each sandbox that is locked for it, as Kubernetes has it."""
        found = {}
        for cluster, kube in self.kubes.items():
            namespace = self.namespace if cluster == "hub" else self.remote
            async for obj in kube.items(SANDBOXES, namespace, labels="sandfleet.io/claim"):
                claim = obj["metadata"]["labels"]["sandfleet.io/claim"]
                found.setdefault(claim, []).append((cluster, obj["metadata"]["name"]))
        return found

"""Those who scale and roll pools and edit mirrored objects, and how all that should end up."""

import asyncio
import base64
import contextlib
import itertools
import secrets

from sandfleet.kube import KubeError
from sandfleet.kube.resource import CONFIG_MAPS, PODS, SECRETS
from sandfleet.resources.names import SANDBOX_SETS, SANDBOXES
from tests.chaos.evidence import Pair
from tests.support.mirrors import ALLOW, uid_of, version_of
from tests.support.searching import FLEET, Searcher
from tests.support.world import is_ready, name_of, pod_template

SPREAD_SIZE = 8
ROLLING_SIZES = range(6, 17)
WAITING_CLAIMS = 100
PAGES = 8
PAGE_LABEL = "chaos/page"
POOL_LABEL = "agents.kruise.io/sandbox-pool"
POOL_EDIT_SECONDS = 4
PAGE_EDIT_SECONDS = 0.5


class Operators:
    def __init__(self, pool, draw):
        self._pool, self._world, self._draw = pool, pool.fleet, draw
        self._bystanders = []
        self.marks = {kind: secrets.token_hex(12) for kind in ("Secret", "ConfigMap")}
        self.is_over = False

    def namespace_in(self, cluster):
        return self._pool.namespace if cluster == "hub" else self._pool.remote

    async def set_up(self):
        """With an empty pool on which one owner keeps waiting, and a pool that cannot work (G10)."""
        world = self._world
        spec = {"replicas": SPREAD_SIZE, "template": pod_template()}
        await self._pool.put(SANDBOX_SETS, "SandboxSet", "spread", annotations=ALLOW, spec=spec)
        await world.apply_pool(ROLLING_SIZES[-1], "rolling")
        await world.apply_pool(0, "empty")
        await world.apply_pool(3, "bad", template=None, templateRef={"name": "missing"})
        await self._add_bystanders()
        await world.wait_until_full(ROLLING_SIZES[-1], "rolling")
        for number in range(WAITING_CLAIMS):
            body = world.claim_body(f"waits-{number}", pool="empty", timeoutSeconds=600)
            await world.submit(body, f"{world.owner}-busy")

    async def _add_bystanders(self):
        """They look like ours, or have the name of something that we would make."""
        like_a_member = {"name": "spread-stranger", "labels": {POOL_LABEL: "spread"}}
        pod = {"spec": pod_template()["spec"] | {"schedulerName": "nobody"}}
        for cluster, kube in self._pool.kubes.items():
            wanted = [(PODS, like_a_member, pod)]
            if cluster != "hub":
                wanted += [
                    (CONFIG_MAPS, {"name": name}, {"data": {"by": "them"}}) for name in ("taken", "own")
                ]
            for resource, metadata, fields in wanted:
                metadata = metadata | {"namespace": self.namespace_in(cluster)}
                self._bystanders.append(
                    (cluster, resource, await kube.create(resource, {"metadata": metadata} | fields))
                )
        await self._pool.put(CONFIG_MAPS, "ConfigMap", "taken", annotations=ALLOW, data={"by": "us"})

    async def keep_editing_the_pool(self):
        for number in itertools.count():
            await asyncio.sleep(POOL_EDIT_SECONDS)
            if self.is_over:
                return
            spec = {"replicas": self._draw.choice(ROLLING_SIZES)}
            if number % 3 == 2:
                spec = {"template": pod_template(image=f"example:{number}")}
            with contextlib.suppress(KubeError):
                await self._world.kube.patch(SANDBOX_SETS, self._pool.namespace, "rolling", {"spec": spec})

    async def keep_editing_pages(self):
        for number in itertools.count():
            await asyncio.sleep(PAGE_EDIT_SECONDS)
            if self.is_over:
                return
            with contextlib.suppress(KubeError):
                name = f"page-{self._draw.randrange(PAGES)}"
                if self._draw.random() < 0.2:
                    await self._world.delete(CONFIG_MAPS, name)
                else:
                    await self.put_page(name, number)

    async def put_page(self, name, edition):
        """With a Secret of the same name."""
        options = {"annotations": ALLOW, "labels": {PAGE_LABEL: "yes"}}
        data = {"edition": str(edition), "mark": self.marks["ConfigMap"]}
        await self._pool.put(CONFIG_MAPS, "ConfigMap", name, data=data, **options)
        data |= {"mark": self.marks["Secret"]}
        encoded = {key: base64.b64encode(value.encode()).decode() for key, value in data.items()}
        await self._pool.put(SECRETS, "Secret", name, data=encoded, **options)

    async def _items(self, cluster, resource, labels=""):
        kube = self._pool.kubes[cluster]
        return [each async for each in kube.items(resource, self.namespace_in(cluster), labels=labels)]

    async def sizes(self):
        def image(obj):
            return obj["spec"]["template"]["spec"]["containers"][0]["image"]

        pairs = []
        for cluster, name in (("hub", "rolling"), *((cluster, "spread") for cluster in self._pool.kubes)):
            pool = await self._world.pool(name)
            labels = f"{POOL_LABEL}={name},agents.kruise.io/sandbox-claimed=false"
            members = await self._items(cluster, SANDBOXES, labels)
            current = [each for each in members if is_ready(each) and image(each) == image(pool)]
            wanted = (pool["spec"]["replicas"],) * 2
            pairs.append(
                Pair(f"members of {name} in {cluster}, and ready ones", wanted, (len(members), len(current)))
            )
        return pairs

    async def copies(self):
        def contents(objects):
            return {name_of(each): each["data"]["edition"] for each in objects}

        pairs = []
        for resource in (CONFIG_MAPS, SECRETS):
            wanted = contents(await self._items("hub", resource, PAGE_LABEL))
            for member in self._world.members:
                found = contents(await self._items(member, resource, PAGE_LABEL))
                pairs.append(Pair(f"{resource.plural} in {member}", wanted, found))
                if resource is CONFIG_MAPS:
                    path = f"{FLEET}/clusters/{member}/api/v1/namespaces/{self._pool.remote}/configmaps"
                    answer = await Searcher(self._world, "search").ask(path, labelSelector=PAGE_LABEL)
                    indexed = contents(answer.body.get("items", ()))
                    pairs.append(Pair(f"{member}'s configmaps in the inventory", wanted, indexed))
        return pairs

    async def pods(self):
        pairs = []
        for cluster in self._pool.kubes:
            wanted = set(map(name_of, await self._items(cluster, SANDBOXES))) | {"spread-stranger"}
            odd = wanted ^ set(map(name_of, await self._items(cluster, PODS)))
            pairs.append(
                Pair(f"Sandboxes without a Pod, or Pods without a Sandbox, in {cluster}", set(), odd)
            )
        return pairs

    async def bystanders(self):
        pairs = []
        for cluster, resource, made in self._bystanders:
            now = await self._pool.kubes[cluster].get(resource, self.namespace_in(cluster), name_of(made))
            what = f"the UID and version of {resource.plural}/{name_of(made)} in {cluster}"
            pairs.append(Pair(what, (uid_of(made), version_of(made)), now and (uid_of(now), version_of(now))))
        return pairs

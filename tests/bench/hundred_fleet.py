"""A hub with real services, and one pool that is spread over simulated members."""

import asyncio
import contextlib
import re
import sys
import time
from collections import Counter

import aiohttp
import orjson

from sandfleet.devstack.services import search_key
from sandfleet.kube import Kube
from sandfleet.kube import resource as core
from sandfleet.kube.inline import Connection
from sandfleet.resources.names import PEDIA_CLUSTERS, SANDBOX_SETS, SANDBOXES, SYSTEM_NAMESPACE
from sandfleet.runtime.tasks import for_each
from tests.bench.hundred_members import ORIGINAL, REQUESTS_PATH, member_name
from tests.support.clusters import b64
from tests.support.fleet_pools import FleetPool
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition

AGGREGATED = "application/json;g=apidiscovery.k8s.io;v=v2;as=APIGroupDiscoveryList"
COPIED = (
    *(SANDBOXES, SANDBOX_SETS, core.PODS, core.NODES, core.NAMESPACES, core.CONFIG_MAPS),
    *(core.SERVICE_ACCOUNTS, core.SERVICES, core.NETWORK_POLICIES),
)
SYNCED = [
    {"group": "", "resources": ["configmaps", "namespaces", "nodes", "services"]},
    {"group": "apps", "resources": ["deployments"]},
]
LOAD_SECONDS = 1800
LOOK_SECONDS, REPORT_SECONDS = 1, 30
_BUSY = re.compile(
    r"^sandfleet_(cache_fresh\S* 0\.0|ready 0\.0|(queued|retry_backlog) [1-9].*)$", re.MULTILINE
)


class SimulatedFleet:
    """`fleet` has one real member, which is copied, and then gives way to the first simulated one."""

    def __init__(self, fleet, members, sandboxes, in_hub, source=None):
        """`source` has the variables with which a service starts, if it is not today's."""
        self._source = source
        self.fleet, self.members, self.sandboxes, self.in_hub = fleet, members, sandboxes, in_hub
        self.registered = 1
        self._cleanup = contextlib.AsyncExitStack()

    async def __aenter__(self):
        fleet, stack = self.fleet, self.fleet.stack
        self._services = [name for name in stack.running() if name in stack.services]
        # A simulated Pod runs no canary.
        everyone = ",".join(["hub", *map(member_name, range(1, self.members + 1))])
        await fleet.stop("pod-keeper")
        await asyncio.to_thread(
            stack.start, "pod-keeper", {"SANDFLEET_OPEN_CLUSTERS": everyone} | (self._source or {})
        )
        self.pool = FleetPool(fleet)
        everywhere = {"key": "sandfleet.io/sandboxes", "operator": "Exists"}
        await self.pool.offload(clusterSelector={"nodeSelectorTerms": [{"matchExpressions": [everywhere]}]})
        await self.pool.apply(self.in_hub, "*=1")
        await self.pool.wait_for_stock(self.in_hub, 1, seconds=LOAD_SECONDS)
        await fleet.stop("pool-scaler")
        await self.pool.apply(self.in_hub, f"*={self.sandboxes}")
        await eventually_equal(self._size_of_copy, self.sandboxes)
        await self._start_members()
        self._original = await fleet.kube.get(PEDIA_CLUSTERS, "", ORIGINAL)
        await fleet.kube.set_fields(
            PEDIA_CLUSTERS,
            "",
            ORIGINAL,
            self._original["metadata"]["resourceVersion"],
            {"spec": await self._spec(ORIGINAL)},
        )
        await self.pool.wait_for_stock(self.in_hub, self.sandboxes, seconds=LOAD_SECONDS)
        await asyncio.to_thread(stack.stop, ORIGINAL)
        await asyncio.to_thread(stack.stop, f"{ORIGINAL}-node")
        await self.refill()
        return self

    async def __aexit__(self, *_):
        await self._cleanup.aclose()

    async def _size_of_copy(self):
        return (await self.pool.member.get(SANDBOX_SETS, self.pool.remote, "pool"))["spec"]["replicas"]

    async def _start_members(self):
        real, stack = self.pool.member, self.fleet.stack
        documents = {path: await real.call("GET", path, accept=AGGREGATED) for path in ("/api", "/apis")}
        documents |= {"/version": await real.call("GET", "/version"), "/readyz": "ok"}
        objects = {each.plural: [obj async for obj in real.items(each)] for each in COPIED}
        original = stack.directory / "original-member.json"
        original.write_bytes(orjson.dumps({"documents": documents, "objects": objects}))
        arguments = (
            original,
            self.members,
            self.sandboxes,
            stack.search_certificate,
            search_key(stack.directory),
        )
        pipe = asyncio.subprocess.PIPE
        process = await asyncio.create_subprocess_exec(
            sys.executable, "-m", "tests.bench.hundred_members", *map(str, arguments), stdin=pipe, stdout=pipe
        )
        self._cleanup.push_async_callback(process.wait)
        self._cleanup.callback(process.stdin.close)
        self._server = f"https://127.0.0.1:{int(await process.stdout.readline())}"
        connection = Connection(
            server=self._server, ca=stack.search_certificate.read_bytes(), token=ORIGINAL.encode()
        )
        self.first = await self._cleanup.enter_async_context(
            Kube(connection.credentials(), None, "benchmark")
        )

    async def _spec(self, name):
        """With its credentials in a Secret, as `sandfleet clusters add` leaves them."""
        data = {"token": b64(name), "ca": b64(self.fleet.stack.search_certificate.read_bytes())}
        await self.fleet.apply(core.SECRETS, "Secret", f"simulated-{name}", SYSTEM_NAMESPACE, data=data)
        references = {key: {"name": f"simulated-{name}", "key": key} for key in data}
        return {"apiserver": self._server, "authenticationFrom": references, "syncResources": SYNCED}

    async def register_the_rest(self):
        """Returns the seconds until the fleet is at rest."""

        async def register(number):
            name, was = member_name(number), self._original["metadata"]
            marks = orjson.dumps({"labels": was["labels"], "annotations": was["annotations"]})
            meta = orjson.loads(marks.replace(ORIGINAL.encode(), name.encode())) | {"name": name}
            obj = {"apiVersion": PEDIA_CLUSTERS.api_version, "kind": "PediaCluster", "metadata": meta}
            await self.fleet.kube.create(PEDIA_CLUSTERS, obj | {"spec": await self._spec(name)})

        started = time.perf_counter()
        await for_each(range(2, self.members + 1), register, at_once=4)
        self.registered = self.members
        await self.wait_until_at_rest()
        return time.perf_counter() - started

    async def refill(self):
        await asyncio.to_thread(self.fleet.stack.start, "pool-scaler", self._source, False)
        await self.wait_until_at_rest()

    async def wait_until_at_rest(self):
        """Every pool is full, every member is synced, every cache is fresh, and no work is queued."""
        full = {"hub": self.in_hub} | {member_name(n + 1): self.sandboxes for n in range(self.registered)}

        async def is_at_rest():
            await asyncio.sleep(LOOK_SECONDS)
            for service in self._services:
                await self._check_idle(service)
            async for cluster in self.fleet.kube.items(PEDIA_CLUSTERS):
                assert condition(cluster, "ResourcesSynced").get("status") == "True", cluster.get("status")
            pools = (await self.fleet.ask("pools", {"namespace": self.fleet.namespace})).get("pools", ())
            stock = {pool["cluster"]: pool["available"] for pool in pools if not pool.get("problem")}
            assert stock == full, [
                pool for pool in pools if stock.get(pool["cluster"]) != full[pool["cluster"]]
            ]
            return True

        for _ in range(2):  # The second look catches what the first one's last answers set off.
            for waited in range(REPORT_SECONDS, LOAD_SECONDS + 1, REPORT_SECONDS):
                try:
                    await eventually(is_at_rest, REPORT_SECONDS)
                    break
                except AssertionError as error:
                    print(f"  Not at rest after {waited} s: {str(error)[:300]}", flush=True)
            else:
                raise TimeoutError(f"the fleet is not at rest after {LOAD_SECONDS} s")

    async def _check_idle(self, service):
        if service not in self.fleet.stack.running():
            raise RuntimeError(
                f"{service} has ended:\n{self.fleet.stack.log_path(service).read_text()[-3000:]}"
            )
        try:
            async with self.fleet.http.get(f"{self.fleet.stack.health_url(service)}/metrics") as response:
                busy = _BUSY.search(await response.text())
        except (OSError, aiohttp.ClientError) as error:
            raise AssertionError(f"{service}: {error}") from None
        assert not busy, f"{service}: {busy[0]}"

    async def member_requests(self):
        """So far, by the service and what it asked."""
        return Counter(await self.first.call("GET", REQUESTS_PATH))

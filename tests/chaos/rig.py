"""A hub and two members behind fronts, three NATS servers, PostgreSQL, and two replicas of each service."""

import asyncio
import contextlib
import os

import aiohttp

from sandfleet.devstack import Stack, StackOptions
from sandfleet.devstack.services import service_kubeconfig
from sandfleet.devstack.state import HUB, State
from sandfleet.kube import Kube
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.resources.registration import wait_for_conditions
from sandfleet.runtime.discovery import service_names
from tests.chaos.network import start_process_node
from tests.support.front import Front
from tests.support.internet import Internet
from tests.support.nats_cluster import NatsCluster
from tests.support.waiting import eventually
from tests.support.world import FLEET_MEMBERS

CLUSTERS = (HUB, *FLEET_MEMBERS)
START_SECONDS = 300
SHARDING_CONFIG = "chaos"
SHARDED_CLAIMERS = ("claimer", "claimer-2", "claimer-3")


def replicas_of(service):
    return service, f"{service}-2"


class Rig:
    def __init__(self, directory, *, shards_claimers=False):
        self.stack, self.nats = Stack(directory / "stack"), NatsCluster(directory)
        self.replicas = [name for service in service_names() for name in replicas_of(service)]
        self.shards_claimers = shards_claimers
        self.replicas += SHARDED_CLAIMERS[2:] if shards_claimers else ()
        self.fronts, self.etcd_urls = {}, {}

    async def __aenter__(self):
        async with contextlib.AsyncExitStack() as cleanup:
            await self.nats.start()
            cleanup.callback(self.nats.kill)
            cleanup.callback(self.stack.down)
            self.http = await cleanup.enter_async_context(
                aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=20))
            )
            options = StackOptions(
                node="simulated",
                members=len(FLEET_MEMBERS),
                postgres=True,
                services=[],
                nats_url=self.nats.url,
                settings={"SANDFLEET_STREAM_REPLICAS": "3"},
                owner_pid=os.getpid(),
            )
            await asyncio.to_thread(self.stack.up, options)
            self.hub = await cleanup.enter_async_context(await Kube.connect(str(self.stack.kubeconfig)))
            state = State.load(self.stack.directory)
            for name in CLUSTERS:
                self.fronts[name] = await cleanup.enter_async_context(Front.of(self.stack, name))
                self.etcd_urls[name] = f"http://{state.address(f'{name}-etcd')}"
            self.internet = await cleanup.enter_async_context(Internet(self.stack))
            await start_process_node(self.stack, self.hub)
            await self._start_services()
            self._cleanup = cleanup.pop_all()
        return self

    async def __aexit__(self, *_):
        await self._cleanup.aclose()

    async def _start_services(self):
        for service in service_names():
            if (path := service_kubeconfig(self.stack.directory, service)).exists():
                self.fronts[HUB].write_kubeconfig(path, path)
        for member in FLEET_MEMBERS:
            await self.hub.patch(PEDIA_CLUSTERS, "", member, {"spec": {"apiserver": self.fronts[member].url}})
        for name in self.replicas:
            await self.start(name)
        self._health_urls = {name: self.stack.health_url(name) for name in self.replicas}
        await eventually(self.assert_ready, START_SECONDS)
        for member in FLEET_MEMBERS:
            await wait_for_conditions(self.hub, member, ["Ready", "ResourcesSynced"], START_SECONDS)

    async def start(self, name):
        settings = {}
        if self.shards_claimers and name in SHARDED_CLAIMERS:
            ordinal = str(SHARDED_CLAIMERS.index(name))
            settings = {"SANDFLEET_SHARDING_CONFIG": SHARDING_CONFIG, "SANDFLEET_SHARD_ORDINAL": ordinal}
        await asyncio.to_thread(self.stack.start, name, settings, wait=False)

    async def page(self, name, path):
        """The status and text of a replica's health or metrics page."""
        try:
            async with self.http.get(self._health_urls[name] + path) as response:
                return response.status, await response.text()
        except (aiohttp.ClientError, TimeoutError) as error:
            return 0, repr(error)

    async def unready(self, names=None):
        pages = {name: await self.page(name, "/readyz") for name in names or self.replicas}
        return {name: text for name, (status, text) in pages.items() if status != 200}

    async def assert_ready(self):
        assert not (unready := await self.unready()), unready
        return True

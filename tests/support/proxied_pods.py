"""Gives the pods of the simulated node the proxy's side of the exchange, and a lock to compete for."""

import asyncio
import contextlib
import secrets

from sandfleet.kube import KubeError
from sandfleet.kube.resource import LEASES, PODS
from sandfleet.messages.shards import Report, shard_lock
from sandfleet.runtime.election.shard_reporter import ShardReporter
from sandfleet.shard_proxy.replica import after_receiving

LOCK = "operator"
POLL_SECONDS = 0.1


class ProxiedPods:
    def __init__(self, world):
        self._world = world
        self._reporting = {}
        self.reports = {}
        """By the UID of each pod that exists."""

    async def __aenter__(self):
        self._following = asyncio.create_task(self._follow())
        return self

    async def __aexit__(self, *_):
        tasks = [self._following, *self._reporting.values()]
        for task in tasks:
            task.cancel()
        for result in await asyncio.gather(*tasks, return_exceptions=True):
            assert isinstance(result, asyncio.CancelledError), result

    def silence(self, name):
        [uid] = [uid for uid, report in self.reports.items() if report.member == name]
        self._reporting[uid].cancel()

    async def _follow(self):
        while True:
            names = {
                pod["metadata"]["uid"]: pod["metadata"]["name"] for pod in await self._world.objects(PODS)
            }
            for uid in self.reports.keys() - names.keys():
                self._reporting[uid].cancel()
                del self.reports[uid]
            for uid in names.keys() - self.reports.keys():
                self._start(uid, names[uid])
            with contextlib.suppress(KubeError):
                await self._elect()
            await asyncio.sleep(POLL_SECONDS)

    def _start(self, uid, name):
        def obey(order):
            if order.spec:
                self.reports[uid] = after_receiving(self.reports[uid], order.spec)

        identity = {"member": name, "pod_uid": uid, "identity": f"host_{uid}"}
        self.reports[uid] = Report(
            namespace=self._world.namespace, incarnation=secrets.token_hex(4), **identity
        )
        self._reporting[uid] = asyncio.create_task(
            ShardReporter(self._world.bus, lambda: self.reports[uid], obey).run()
        )

    async def _elect(self):
        """A shard's lowest ordinal leads, so that the order of names cannot pass for that of roles."""
        reports = sorted(self.reports.values(), key=lambda report: report.member, reverse=True)
        for shard, report in {each.current.shard: each for each in reports if each.current}.items():
            spec = {"holderIdentity": report.identity, "leaseDurationSeconds": 3600}
            await self._world.apply(LEASES, "Lease", shard_lock(LOCK, shard), spec=spec)

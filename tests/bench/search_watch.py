"""The time until the watchers of search have a change in a member, beside the time until it is found."""

import asyncio
import contextlib
import os
import time
from statistics import median

from yarl import URL

from sandfleet.kube.credentials import load_credentials
from tests.bench.inventory import PATIENCE_SECONDS, Bench, name_for, row
from tests.support.clusters import CONFIG_MAPS, Clusters

MAX_RATIO = 1.5


class Watcher(asyncio.Protocol):
    """It only looks for one text, since all the watchers share this process and its clock."""

    def __init__(self, request):
        self._request = request
        self._received = b""
        self.expect(b"200 OK")

    def expect(self, text):
        self._text = text
        self.found_at = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        transport.write(self._request)

    def data_received(self, data):
        self._received += data
        if self._text in self._received and not self.found_at.done():
            self._received = b""
            self.found_at.set_result(time.perf_counter())


@contextlib.asynccontextmanager
async def watching(fleet, path, version, count):
    search = await load_credentials(str(fleet.stack.kubeconfig), "search")
    url = URL(search.server + path).with_query(watch="true", resourceVersion=version)
    request = f"GET {url.path_qs} HTTP/1.1\r\nHost: search\r\nAuthorization: {search.authorization}\r\n\r\n"
    with contextlib.ExitStack() as connections:
        watchers = []
        for _ in range(count):
            transport, watcher = await asyncio.get_running_loop().create_connection(
                lambda: Watcher(request.encode()), url.host, url.port, ssl=search.tls
            )
            connections.callback(transport.abort)
            await asyncio.wait_for(watcher.found_at, PATIENCE_SECONDS)
            watchers.append(watcher)
        yield watchers


class WatchBench(Bench):
    async def measure_watches(self, database_url, watcher_count, samples):
        await self._fleet.restart("cluster-synchro", database_url=database_url, hub_resources="")
        await self._fleet.restart("search", database_url=database_url)
        await self._fleet.wait_until_healthy()
        await self._register()
        await self._clusters.synced()
        alone = [await self._until_searchable([]) for _ in range(samples)]
        page = await self._clusters.search.call("GET", self._path, query={"limit": "1"})
        version = page["metadata"]["resourceVersion"]
        async with watching(self._fleet, self._path, version, watcher_count) as watchers:
            delays, meanwhile = [], []
            for _ in range(samples):
                delays.append(await self._until_watched(watchers))
                meanwhile.append(await self._until_searchable(watchers))
        await self.unregister(self._clusters.name)

        for beside, searchable in (("with no watchers", alone), ("with the watchers", meanwhile)):
            print(f"  Beside until it is searchable, {beside}:")
            for what, pick in (("median", median), ("last", max)):
                delay, baseline = median(map(pick, delays)), median(searchable)
                ratio = delay / baseline
                row(
                    f"Until the {what} has it",
                    delay,
                    "searchable",
                    baseline,
                    f"{ratio:.1f}x",
                    ratio <= MAX_RATIO,
                )

    async def _change(self, watchers):
        """The new data, and the time of the member's reply."""
        data = {"text": os.urandom(512).hex()}
        for watcher in watchers:
            watcher.expect(data["text"][:32].encode())
        await self._member.patch(CONFIG_MAPS, self._fleet.namespace, name_for(0), {"data": data})
        return data, time.perf_counter()

    async def _until_searchable(self, watchers):
        data, written_at = await self._change(watchers)
        await self._until_shown(0, data)
        delay = time.perf_counter() - written_at
        await _arrivals(watchers)
        return delay

    async def _until_watched(self, watchers):
        _, written_at = await self._change(watchers)
        return [arrival - written_at for arrival in await _arrivals(watchers)]


async def _arrivals(watchers):
    async with asyncio.timeout(PATIENCE_SECONDS):
        return [await watcher.found_at for watcher in watchers]


async def measure(fleet, watcher_count, samples):
    databases = {
        "SQLite": f"sqlite:///{fleet.stack.directory}/bench.db",
        "PostgreSQL": fleet.stack.database_url,
    }
    clusters = await Clusters(fleet).__aenter__()
    bench = WatchBench(fleet, clusters)
    try:
        await bench.unregister("member-1")
        await bench.grow(100)
        for database, url in databases.items():
            print(f"A change, {watcher_count} watchers, {database}, on {os.cpu_count()} cores", flush=True)
            await bench.measure_watches(url, watcher_count, samples)
    finally:
        await clusters.search.close()

"""Syncing and searching ConfigMaps of 1 KB, on both databases, beside the same work on the member."""

import asyncio
import os
import time
from statistics import median

from sandfleet.kube import KubeError
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.runtime.tasks import for_each
from tests.bench.report import resident_megabytes, verdict
from tests.support.clusters import CONFIG_MAPS, Clusters
from tests.support.waiting import eventually_equal

SERVICES = ("watcher", "cluster-synchro", "search")
MATCHES = 100
SAMPLES = 100
SYNCS = 3
POLL_SECONDS = 0.02
PATIENCE_SECONDS = 600
MAX_GROWTH = 1.5


def name_for(number):
    return f"map-{number:07}"


async def timed(work):
    started = time.perf_counter()
    result = await work
    return time.perf_counter() - started, result


def row(what, seconds, beside, its_seconds, ratio, met):
    times = f"{seconds * 1000:9.1f} ms   {beside:<14}{its_seconds * 1000:8.1f} ms"
    print(f"  {what:<29}{times}  {ratio:>7}  {verdict(met)}")


class Bench:
    def __init__(self, fleet, clusters):
        self._fleet = fleet
        self._clusters = clusters
        self._member = fleet.members["member-1"]
        self._path = CONFIG_MAPS.path(fleet.namespace)
        self._size = 0

    async def grow(self, size):
        async def create(number):
            labels = {"app": "bench", "tier": f"t{number % 7}", "group": f"g{number // MATCHES}"}
            meta = {"namespace": self._fleet.namespace, "name": name_for(number), "labels": labels}
            await self._member.create(
                CONFIG_MAPS, {"metadata": meta, "data": {"text": os.urandom(512).hex()}}
            )

        await for_each(range(self._size, size), create, at_once=32)
        self._size = size

    async def unregister(self, name):
        await self._fleet.kube.call("DELETE", PEDIA_CLUSTERS.path("", name))
        await eventually_equal(lambda: self._clusters.get(name), None, PATIENCE_SECONDS)

    async def measure(self, database_url):
        """Prints the ratios, and returns what must not grow with the number of objects."""
        await self._fleet.restart("watcher")
        await self._fleet.restart("cluster-synchro", database_url=database_url, hub_resources="")
        await self._fleet.restart("search", database_url=database_url)
        await self._fleet.wait_until_healthy()
        lists, syncs = [], []
        for round_ in range(SYNCS):
            if round_:
                await self.unregister(self._clusters.name)
            lists.append((await timed(self._bare_list()))[0])
            syncs.append((await timed(self._register()))[0])
            await self._clusters.synced()
        on_member, in_search = await self._label_queries()
        write, delay = await self._changes()
        memory = {name: self._peak_megabytes(name) for name in (*SERVICES, "nats")}
        await self.unregister(self._clusters.name)

        sync, bare, ratio = median(syncs), median(lists), on_member / in_search
        row(
            "Registering until searchable", sync, "a bare list", bare, f"{sync / bare:.1f}x", sync <= 7 * bare
        )
        row("A label query", in_search, "on the member", on_member, f"1/{ratio:.1f}", ratio >= 15)
        row(
            "A change until searchable",
            delay,
            "the write",
            write,
            f"{delay / write:.1f}x",
            delay <= 2 * write,
        )
        print(
            f"  Peak memory: {', '.join(f'{name} {size:.0f} MB' for name, size in memory.items())}",
            flush=True,
        )
        return {"time per object": sync / self._size} | {
            f"{name}'s memory": memory[name] for name in SERVICES
        }

    async def _bare_list(self):
        listed = sum([len(page["items"]) async for page in self._member.pages(CONFIG_MAPS)])
        assert listed >= self._size

    async def _register(self):
        await self._clusters.apply()
        async with asyncio.timeout(PATIENCE_SECONDS):
            # Counting costs the database more, so it waits for the object that is listed last.
            while not await self._get(self._size - 1) or await self._count() < self._size:
                await asyncio.sleep(POLL_SECONDS)

    async def _get(self, number):
        try:
            return await self._clusters.search.call(
                "GET", f"/clusters/{self._clusters.name}{self._path}/{name_for(number)}"
            )
        except KubeError as error:
            assert error.status in (400, 404), error
            return None

    async def _count(self):
        query = {"limit": "1", "withRemainingCount": "true", "labelSelector": "app=bench"}
        page = await self._clusters.search.call("GET", self._path, query=query)
        return len(page["items"]) + page["metadata"].get("remainingItemCount", 0)

    async def _label_queries(self):
        times = {self._member: [], self._clusters.search: []}
        for sample in range(SAMPLES):
            query = {"labelSelector": f"group=g{sample % (self._size // MATCHES)}"}
            for server, seconds in times.items():
                took, page = await timed(server.call("GET", self._path, query=query))
                assert len(page["items"]) == MATCHES
                seconds.append(took)
        return map(median, times.values())

    async def _changes(self):
        writes, delays = [], []
        for number in range(SAMPLES):
            patch = {"data": {"text": os.urandom(512).hex()}}
            writes.append(
                (
                    await timed(
                        self._member.patch(CONFIG_MAPS, self._fleet.namespace, name_for(number), patch)
                    )
                )[0]
            )
            delays.append((await timed(self._until_shown(number, patch["data"])))[0])
        return median(writes), median(delays)

    async def _until_shown(self, number, data):
        async with asyncio.timeout(PATIENCE_SECONDS):
            while (await self._get(number))["data"] != data:
                pass

    def _peak_megabytes(self, name):
        return resident_megabytes(self._fleet.stack.pid(name), peak=True)


async def measure(fleet, sizes):
    databases = {
        "SQLite": f"sqlite:///{fleet.stack.directory}/bench.db",
        "PostgreSQL": fleet.stack.database_url,
    }
    clusters = await Clusters(fleet).__aenter__()
    bench, first = Bench(fleet, clusters), {}
    try:
        await bench.unregister("member-1")
        for size in sizes:
            await bench.grow(size)
            for database, url in databases.items():
                print(f"{size} ConfigMaps, {database}, on {os.cpu_count()} cores", flush=True)
                figures = await bench.measure(url)
                for name, value in figures.items() if database in first else ():
                    growth = value / first[database][name]
                    print(f"  Beside {sizes[0]}: {name} {growth:.2f}x  {verdict(growth <= MAX_GROWTH)}")
                first.setdefault(database, figures)
    finally:
        await clusters.search.close()

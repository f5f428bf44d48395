"""Syncing and searching ConfigMaps of 1 KB, on both databases, beside the member and the released commit."""

import asyncio
import os
import tempfile
import time
from functools import partial
from statistics import median
from typing import NamedTuple

from sandfleet.kube import KubeError
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.runtime.tasks import for_each
from tests.bench.report import resident_megabytes, verdict
from tests.support.backends import psql
from tests.support.clusters import CONFIG_MAPS, Clusters
from tests.support.released import RELEASE, source_of
from tests.support.waiting import eventually, eventually_equal

SERVICES = ("watcher", "cluster-synchro", "search")
MATCHES = 100
SAMPLES = 100
SYNCS = 3
POLL_SECONDS = 0.02
PATIENCE_SECONDS = 600
MAX_GROWTH = 1.5
TURNS = 3
MOST_DELAY = 0.6


def name_for(number):
    return f"map-{number:07}"


async def timed(work):
    started = time.perf_counter()
    result = await work
    return time.perf_counter() - started, result


def row(what, seconds, beside, its_seconds, ratio, met):
    times = f"{seconds * 1000:9.1f} ms   {beside:<14}{its_seconds * 1000:8.1f} ms"
    print(f"  {what:<29}{times}  {ratio:>7}  {verdict(met)}")


class Summary(NamedTuple):
    sync: float
    query: float
    delay: float
    megabytes: float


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

    async def _start_afresh(self, database_url, source):
        """`source` has the variables with which the services start, if they are not today's."""
        for name in SERVICES:
            await self._fleet.stop(name)
        await self._fleet.wipe_nats()
        settings = {"SANDFLEET_DATABASE_URL": database_url, "SANDFLEET_HUB_RESOURCES": ""} | (source or {})
        for name in SERVICES:
            await asyncio.to_thread(self._fleet.stack.start, name, settings, False)
        for name in SERVICES:
            await eventually(partial(self._fleet.is_ready, name))

    async def delay(self, database_url, source):
        """The median time from a change until it is searchable."""
        await self._start_afresh(database_url, source)
        await self._register()
        await self._clusters.synced()
        _, delay = await self._changes()
        await self.unregister(self._clusters.name)
        return delay

    async def measure(self, database_url, source=None):
        """Prints the ratios, and returns what must not grow with the number of objects."""
        await self._start_afresh(database_url, source)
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
        self.latest = Summary(sync, in_search, delay, sum(memory.values()))
        each = ", ".join(f"{name} {size:.0f} MB" for name, size in memory.items())
        print(f"  Peak memory: {each}; {self.latest.megabytes:.0f} MB in all", flush=True)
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


async def beside_the_release(fleet, bench, size):
    """On PostgreSQL, where today's code has just been measured. Each side has a database of its own."""
    ours, our_url = bench.latest, fleet.stack.database_url
    psql(fleet.stack.directory / "bin" / "psql", our_url, "CREATE DATABASE released")
    their_url = f"{our_url.rpartition('/')[0]}/released"
    with tempfile.TemporaryDirectory() as directory:
        source = source_of(directory)
        print(f"{size} ConfigMaps, PostgreSQL, with {RELEASE}", flush=True)
        await bench.measure(their_url, source)
        theirs = bench.latest
        turns = [(ours.delay, theirs.delay)]
        for _ in range(TURNS - 1):
            turns.append((await bench.delay(our_url, None), await bench.delay(their_url, source)))
    delay, their_delay = map(median, zip(*turns, strict=True))
    print(f"Beside {RELEASE}, on PostgreSQL")
    for what, now, then, most in (
        ("Registering until searchable", ours.sync, theirs.sync, None),
        ("A label query", ours.query, theirs.query, None),
        ("A change until searchable", delay, their_delay, MOST_DELAY),
    ):
        judged = f"{verdict(now <= most * then)} (target: at most {most}x)" if most else ""
        print(f"  {what:<29}{now * 1000:9.1f} ms{then * 1000:9.1f} ms  {now / then:.2f}x  {judged}")
    memory = f"{ours.megabytes:9.0f} MB{theirs.megabytes:9.0f} MB  {ours.megabytes / theirs.megabytes:.2f}x"
    print(
        f"  {'Peak memory in all':<29}{memory}  {verdict(ours.megabytes < theirs.megabytes)} (target: lower)",
        flush=True,
    )


async def measure(fleet, sizes, *, with_released):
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
            if with_released and size == sizes[0]:
                await beside_the_release(fleet, bench, size)
    finally:
        await clusters.search.close()

"""Twins are objects of one namespace and name in different clusters.

An informer keeps them under one key, and drops that key when any of them is deleted. So a watch follows such
a deletion with a twin that is left.
"""

import asyncio
from collections.abc import Collection
from dataclasses import replace
from typing import TYPE_CHECKING

from sandfleet.inventory.query import NAME, NAMESPACE, Cursor, FieldTest, Operator, Query
from sandfleet.search.events import Stored
from sandfleet.search.feed import BATCH_BYTES

if TYPE_CHECKING:
    from sandfleet.inventory.reader import InventoryReader

PAGE_OBJECTS = 500

Twins = dict[tuple[str, tuple[str, str]], Stored]
"""By the cluster and key of the object that has gone."""


class TwinFinder:
    def __init__(self, reader: "InventoryReader", turns: asyncio.Semaphore) -> None:
        self._reader = reader
        self._turns = turns
        self._open: dict[str, asyncio.Task[Twins]] = {}

    async def find(self, query: Query, gone: Collection[Stored], version: int) -> Twins:
        """As of `version` or later. Watches that ask the same at once share the answer."""
        places = sorted({(each.cluster, each.key) for each in gone})
        if len({cluster for cluster, _ in (*query.sources, *places)}) < 2:
            return {}
        question = repr((query, places, version))
        if not (task := self._open.get(question)):
            task = self._open[question] = asyncio.create_task(self._look(query, places))
            task.add_done_callback(lambda _: self._open.pop(question))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())  # All may have left.
        return await asyncio.shield(task)

    async def _look(self, query: Query, places: list[tuple[str, tuple[str, str]]]) -> Twins:
        clusters_of: dict[tuple[str, str], list[str]] = {}
        for cluster, key in places:
            clusters_of.setdefault(key, []).append(cluster)
        namespaces, names = (tuple(set(part)) for part in zip(*clusters_of, strict=True))
        named = FieldTest(NAMESPACE, Operator.IN, namespaces), FieldTest(NAME, Operator.IN, names)
        query = replace(query, fields=(*query.fields, *named))
        found: Twins = {}
        cursor: Cursor | None = Cursor()
        while cursor and len(found) < len(places):
            async with self._turns:
                page = await self._reader.page(query, cursor, limit=PAGE_OBJECTS, max_bytes=BATCH_BYTES)
            for twin in map(Stored, page.objects):
                for cluster in clusters_of.get(twin.key, ()):
                    if cluster != twin.cluster:
                        found.setdefault((cluster, twin.key), twin)
            cursor = page.next
        return found

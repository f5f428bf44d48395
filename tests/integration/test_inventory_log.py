"""The change log, on SQLite and on PostgreSQL."""

import asyncio
import json
import random

import pytest

from sandfleet.inventory import log_writing, schema
from sandfleet.inventory.model import CLUSTER_ANNOTATION, VersionGone
from sandfleet.inventory.query import Cursor, Query
from tests.support.inventories import CONFIG_MAP, POD, back_up, fill, restore, sql, thing, wipe

CLUSTERS = ("a", "b", "c")


def place_of(body):
    metadata = json.loads(body)["metadata"]
    return metadata["annotations"][CLUSTER_ANNOTATION], metadata["name"]


async def head(reader):
    return (await reader.catalog()).head.version


async def changes_after(reader, version):
    return (await reader.changes(POD.resource, version, max_bytes=1 << 30)).changes


async def listed(reader, catalog=None):
    catalog = catalog or await reader.catalog()
    query = Query(sources=[(source.cluster, POD.resource) for source in catalog.sources])
    page = await reader.page(query, Cursor(), limit=1000, max_bytes=1 << 30, catalog_head=catalog.head)
    return {place_of(body): body for body in page.objects}, page.version


async def follow(reader, objects, version, dice, is_over=lambda: True):
    """Applies the changes to a list. Each must start from exactly what the list has by then."""
    while True:
        was_over = is_over()
        read = await reader.changes(POD.resource, version, max_bytes=dice.choice((1, 2000, 1 << 20)))
        for its_version, old, new in read.changes:
            assert version < its_version <= read.version
            assert objects.pop(place_of(old or new), None) == old
            objects |= {place_of(new): new} if new else {}
            version = its_version
        version = read.version
        if read.is_latest and was_over:
            return objects


async def test_any_list_and_the_changes_after_it_give_the_inventory_while_several_write(ends):
    (inventory, reader), dice, lists = ends, random.Random(1), []

    async def churn(cluster, type_, dice):
        writer = await fill(inventory, cluster, type_, [thing(f"{i}") for i in range(5)])
        for step in range(8):
            names = dice.sample("01234567", 5)
            uids = {name: {"uid": f"{name}-{dice.random() < 0.2}"} for name in names}
            puts = [thing(name, metadata=uids[name], spec={"step": step}) for name in names[1:]]
            await writer.write(puts, [("default", names[0])], step)
            if cluster == "a" and step % 4 == 0:
                lists.append(await listed(reader))
        await writer.sweep(lambda namespace, name: name != "3")

    async def write_all():
        sources = [(cluster, POD) for cluster in CLUSTERS] + [("other", CONFIG_MAP)]
        await asyncio.gather(*(churn(*source, random.Random(i)) for i, source in enumerate(sources)))
        await inventory.remove_cluster("c")
        await fill(inventory, "c", POD, [thing("again")])

    early_catalog, start = await reader.catalog(), await listed(reader)
    writing = asyncio.create_task(write_all())
    live = await follow(reader, *start, dice, writing.done)
    await writing
    final, _ = await listed(reader)
    assert live == final and len(final) > 5
    for objects, version in (*lists, await listed(reader, early_catalog)):
        assert await follow(reader, objects, version, dice) == final


async def test_a_first_sync_copies_no_object_and_an_unchanged_one_is_no_change(ends, database_url):
    inventory, reader = ends
    writer = await fill(inventory, "a", POD, [thing(f"{i}") for i in range(300)])
    version = await head(reader)
    await writer.write([thing("7")], [], 2)
    assert await head(reader) == version
    assert sql(database_url, "SELECT objects, old_body FROM inventory_log WHERE resource != ''") == [
        (300, None)
    ]


async def test_the_log_keeps_to_its_size_and_its_age(ends, database_url, monkeypatch):
    (inventory, reader), versions = ends, []
    monkeypatch.setattr(log_writing, "MAX_LOG_BYTES", 20_000)
    writer = await fill(inventory, "a", POD, [])
    for step in range(30):
        await writer.write([thing("one", data=f"{step:01000}")], [], step)
        versions.append(await head(reader))
    assert 10_000 < sql(database_url, "SELECT sum(length(old_body)) FROM inventory_log")[0][0] <= 20_000
    await inventory.expire_changes()
    assert len(await changes_after(reader, versions[-6])) == 5
    with pytest.raises(VersionGone):
        await changes_after(reader, versions[0])

    monkeypatch.setattr(log_writing, "KEEP_SECONDS", -1)
    await inventory.expire_changes()
    assert sql(database_url, "SELECT old_body FROM inventory_log") == [(None,)]
    assert await changes_after(reader, versions[-1]) == []
    with pytest.raises(VersionGone):
        await changes_after(reader, versions[-2])


async def test_versions_that_a_restore_or_a_wipe_lost_are_gone_for_good(ends, database_url):
    inventory, reader = ends
    await fill(inventory, "a", POD, [thing("kept")])
    kept = await head(reader)
    back_up(database_url)
    await fill(inventory, "a", POD, [thing("lost")])
    lost = await head(reader)
    restore(database_url)
    for name in ("second", "third"):
        with pytest.raises(VersionGone):
            await changes_after(reader, lost)
        await fill(inventory, "a", POD, [thing(name)])
    assert [place_of(change.new)[1] for change in await changes_after(reader, kept)] == ["second", "third"]

    def empty_tables(url):
        for table in schema.metadata.tables:
            sql(url, f"DELETE FROM {table}")

    for damage in (empty_tables, wipe):
        version = await head(reader)
        damage(database_url)
        await inventory.migrate()
        await fill(inventory, "a", POD, [thing("kept")])
        with pytest.raises(VersionGone):
            await changes_after(reader, version)


@pytest.mark.parametrize("dropped", [("log", "log_head"), ()], ids=["as released", "restored over the new"])
async def test_the_first_schema_is_read_as_it_is_and_then_gains_a_log(ends, database_url, dropped):
    inventory, reader = ends
    await fill(inventory, "a", POD, [thing("old")])
    for table in dropped:
        sql(database_url, f"DROP TABLE inventory_{table}")
    sql(database_url, "UPDATE inventory_version SET version_num = '1'")
    before, version = await listed(reader)
    assert (list(before), version) == ([("a", "old")], None)

    await inventory.migrate()
    after, version = await listed(reader)
    await inventory.remove_cluster("a")
    assert after == before
    assert [change[1:] for change in await changes_after(reader, version)] == [(before["a", "old"], None)]


async def test_no_watch_goes_on_across_a_writer_that_did_not_log(ends, database_url):
    inventory, reader = ends
    await fill(inventory, "a", POD, [thing("unlogged")])
    before = await head(reader)
    sql(database_url, f"UPDATE inventory_sources SET writer = '{'0' * 24}'")
    await inventory.open_source("a", POD)
    with pytest.raises(VersionGone):
        await changes_after(reader, before)

    after = await head(reader)
    await fill(inventory, "a", POD, [thing("logged")])
    assert [place_of(change.new)[1] for change in await changes_after(reader, after)] == ["logged"]

"""The store, on SQLite and on PostgreSQL."""

import asyncio
import dataclasses
import gc
import json
import sys
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext

from sandfleet.inventory import database, schema
from sandfleet.inventory.catalog import has_newest_schema
from sandfleet.inventory.model import CLUSTER_ANNOTATION, InventoryError, Source, Superseded
from sandfleet.inventory.query import NAME, Cursor, FieldTest, LabelTest, Operator, Query
from sandfleet.inventory.reader import InventoryReader
from sandfleet.inventory.store import Inventory
from tests.support.backends import empty_database
from tests.support.inventories import CONFIG_MAP, POD, closing, fill, register, sql, thing, wipe


@pytest.fixture
async def inventory(database_url):
    async with closing(Inventory(database_url)) as opened:
        await opened.migrate()
        yield opened


@pytest.fixture
async def reader(database_url):
    async with closing(InventoryReader(database_url)) as opened:
        yield opened


async def stored(reader, cluster="a", type_=CONFIG_MAP, **tests):
    query = Query(sources=[(cluster, type_.resource)], **tests)
    page = await reader.page(query, Cursor(), limit=10_000, max_bytes=1 << 30)
    return [json.loads(body) for body in page.objects]


async def names(reader, *where, **tests):
    return [obj["metadata"]["name"] for obj in await stored(reader, *where, **tests)]


def labelled(key, value):
    return {"labels": (LabelTest(key, Operator.IN, (value,)),)}


def row_counts(url):
    return [sql(url, f"SELECT count(*) FROM inventory_{table}")[0][0] for table in ("objects", "labels")]


async def test_the_migrations_make_the_tables_that_the_code_uses(inventory, database_url):
    with database.backend_for(database_url, read_only=True).connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert compare_metadata(context, schema.metadata) == []
        assert has_newest_schema(connection)


@pytest.mark.system
async def test_processes_may_migrate_at_once(database_url):
    program = "import asyncio, sys, sandfleet.inventory.store as s\n"
    program += "async def main():\n print(flush=True); input(); await s.Inventory(sys.argv[1]).migrate()\n"
    command = (sys.executable, "-c", f"import alembic.command\n{program}asyncio.run(main())", database_url)
    pipe = asyncio.subprocess.PIPE
    racers = [await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe) for _ in range(2)]
    await asyncio.gather(*(racer.stdout.readline() for racer in racers))
    await asyncio.gather(*(racer.communicate(b"\n") for racer in racers))
    assert [racer.returncode for racer in racers] == [0, 0]


async def test_checking_the_schema_again_and_again_holds_no_memory(inventory):
    def tables_in_memory():
        gc.collect()
        return sum(type(each) is sa.Table for each in gc.get_objects())

    await inventory.migrate()
    before = tables_in_memory()
    for _ in range(20):
        await inventory.migrate()
    assert tables_in_memory() <= before


async def test_migrating_keeps_the_rows_and_a_newer_schema(inventory, reader, database_url):
    await fill(inventory, "a", CONFIG_MAP, [thing("one")])
    await inventory.migrate()
    sql(database_url, "UPDATE inventory_version SET version_num = 'later'")
    await inventory.migrate()
    assert sql(database_url, "SELECT * FROM inventory_version") == [("later",)]
    assert await names(reader) == ["one"]


async def test_writes_keep_rows_and_the_label_index_in_step(inventory, reader, database_url):
    old = {"resourceVersion": "90"}
    objects = [thing(name, labels={"app": "x", "id": name}, metadata=old) for name in "abc"]
    writer = await fill(inventory, "a", CONFIG_MAP, objects)
    restored = thing("a", labels={"app": "y"}, metadata={"resourceVersion": "7"})
    await writer.write([restored, objects[2], thing("d")], [("default", "b"), ("default", "unknown")], 9)

    assert await names(reader) == ["a", "c", "d"]
    assert await names(reader, **labelled("app", "x")) == ["c"]
    (found,) = await stored(reader, **labelled("app", "y"))
    assert (found["kind"], found["metadata"]["resourceVersion"]) == ("ConfigMap", "7")
    assert found["metadata"]["annotations"] == {CLUSTER_ANNOTATION: "a"}
    assert row_counts(database_url) == [3, 3]


async def test_an_unchanged_object_is_not_written_again(inventory, reader, database_url):
    writer = await fill(inventory, "a", CONFIG_MAP, [thing("one")])
    sql(database_url, "UPDATE inventory_objects SET body = '{}'")
    await writer.write([thing("one")], [], 2)
    assert await stored(reader) == [{}]


async def test_no_object_poisons_its_batch(inventory, reader, database_url):
    deep = nested = {}
    for _ in range(290):
        nested["in"] = nested = {}
    odd_names = ["nul\0", "nul\0two", "x" * 5000, "x" * 5000 + "y", "é" * 3000, "\x01", "'; --", "half\ud800"]
    objects = [thing(name, name) for name in odd_names] + [
        thing("data", data={"nul": "\0", "big": 1 << 70, "deep": deep, "emoji": "\N{ROCKET}"}),
        thing("labels", labels={"number": 1, "none": None, "a,b": "c", "v": "x,app=forged", "\0": "\0"}),
        *(thing(f"v{i}", metadata={"resourceVersion": v}) for i, v in enumerate(["x", "9" * 5000, 5, "²"])),
        *(thing(f"t{i}", metadata={"creationTimestamp": t}) for i, t in enumerate([None, "x", "0001-01-01"])),
        thing("shapes", metadata={"labels": [], "annotations": None, "ownerReferences": [7], "uid": {}}),
    ]
    writer = await fill(inventory, "a", CONFIG_MAP, objects)

    assert sorted(await stored(reader), key=str) == sorted(objects, key=str)
    for name in odd_names:
        assert await names(reader, fields=(FieldTest(NAME, Operator.IN, (name,)),)) == [name]
    assert await names(reader, name_parts=("xy",)) == ["x" * 5000 + "y"]
    assert await names(reader, **labelled("app", "forged")) == []

    await writer.write([], [(odd_names[0], odd_names[0])], 2)
    assert await writer.sweep(lambda namespace, name: name in odd_names) == len(objects) - len(odd_names)
    assert sorted(await names(reader)) == sorted(odd_names[1:])
    assert row_counts(database_url) == [len(odd_names) - 1, 0]


async def test_a_sweep_completes_its_source_and_touches_no_other(inventory, reader):
    await fill(inventory, "b", CONFIG_MAP, [thing("other")])
    await register(inventory, "a")
    writer = await inventory.open_source("a", CONFIG_MAP)
    for batch in range(3):
        await writer.write([thing(f"{batch}-{i:03}") for i in range(800)], [], batch)
    assert [source.complete for source in (await inventory.catalog()).sources] == [False, True]

    assert await writer.sweep(lambda namespace, name: name.endswith("799")) == 2397
    assert await names(reader) == ["0-799", "1-799", "2-799"]
    assert await names(reader, "b") == ["other"]
    assert [source.complete for source in (await inventory.catalog()).sources] == [True, True]


async def test_opening_a_source_keeps_its_rows_and_fences_the_last_writer(inventory, reader):
    old = await fill(inventory, "a", CONFIG_MAP, [thing("one")])
    await inventory.set_problem("a", CONFIG_MAP.resource, "bad\0news")
    changed = dataclasses.replace(CONFIG_MAP, short_names=("c",), columns=({"name": "Size"},))
    new = await inventory.open_source("a", changed)

    for call in (old.verify(), old.write([thing("two")], [], 2), old.sweep(lambda namespace, name: False)):
        with pytest.raises(Superseded):
            await call
    await asyncio.gather(new.write([], [], 0), new.verify(), new.write([thing("three")], [], 0))
    assert await names(reader) == ["one", "three"]
    expected = Source(cluster="a", type=changed, complete=True, problem="bad?news")
    assert (await reader.catalog()).sources == [expected]


@pytest.mark.parametrize("lost", ["position = 0", "writes = writes - 1"])
async def test_a_writer_notices_lost_writes(inventory, database_url, lost):
    writer = await fill(inventory, "a", CONFIG_MAP, [thing("one")])
    sql(database_url, f"UPDATE inventory_sources SET {lost}")
    with pytest.raises(Superseded):
        await writer.verify()


async def test_removal_leaves_nothing_behind(inventory, reader, database_url):
    def objects():
        return [thing("one", labels={"app": "x"})]

    writers = [await fill(inventory, "a", type_, objects()) for type_ in (CONFIG_MAP, POD)]
    await fill(inventory, "b", POD, objects())
    await inventory.remove_source("a", POD.resource)
    assert (await names(reader), await names(reader, "a", POD)) == (["one"], [])
    for _ in range(2):
        await inventory.remove_cluster("a")
        await inventory.remove_source("a", POD.resource)

    catalog = await inventory.catalog()
    assert (list(catalog.clusters), [source.cluster for source in catalog.sources]) == (["b"], ["b"])
    assert row_counts(database_url) == [1, 1]
    for writer in writers:
        with pytest.raises(Superseded):
            await writer.write(objects(), [], 5)
    with pytest.raises(InventoryError, match="no record of the cluster a"):
        await inventory.open_source("a", POD)


@pytest.mark.parametrize("damage", [wipe, lambda url: sql(url, "DROP TABLE inventory_clusters")])
async def test_a_wiped_database_is_made_anew(inventory, reader, database_url, damage):
    writer = await fill(inventory, "a", CONFIG_MAP, [thing("old")])
    assert await names(reader) == ["old"]
    damage(database_url)
    for call in (reader.catalog(), register(inventory, "a")):
        with pytest.raises(InventoryError, match="no tables yet"):
            await call

    await inventory.migrate()
    await fill(inventory, "a", CONFIG_MAP, [thing("new")])
    with pytest.raises(Superseded):
        await writer.write([thing("late")], [], 2)
    assert await names(reader) == ["new"]


async def test_a_reader_that_slept_through_the_loss_of_the_main_file_reads_the_new_one(tmp_path):
    url = f"sqlite:///{tmp_path}/new/inventory.db"
    async with (
        closing(Inventory(url)) as inventory,
        closing(InventoryReader(url)) as reader,
    ):
        for name in ("old", "new"):
            Path(url.removeprefix("sqlite:///")).unlink(missing_ok=True)
            await inventory.migrate()
            writer = await fill(inventory, "a", CONFIG_MAP, [thing(name)])
            assert await names(reader) == [name]
            await writer.verify()


async def test_lost_connections_to_postgresql_are_replaced(postgres_server):
    with empty_database(postgres_server) as url:
        async with closing(Inventory(url.replace("postgresql:", "postgres:"))) as inventory:
            await inventory.migrate()
            writer = await fill(inventory, "a", CONFIG_MAP, [thing("one")])
            others = "datname = current_database() AND pid <> pg_backend_pid()"
            sql(url, f"SELECT pg_terminate_backend(pid, 30000) FROM pg_stat_activity WHERE {others}")
            await writer.write([thing("two")], [], 2)


async def test_a_call_that_waits_too_long_fails_and_the_next_works(inventory, database_url, monkeypatch):
    writer = await fill(inventory, "a", CONFIG_MAP, [thing("one")])
    backend = database.backend_for(database_url, read_only=False)
    with monkeypatch.context() as patch, backend.connect() as blocker:
        patch.setattr(database, "CALL_SECONDS", 0.1)
        blocker.exec_driver_sql(backend.begin)
        blocker.execute(sa.update(schema.sources).values(problem="locked"))
        with pytest.raises(InventoryError, match="did not answer"):
            await writer.write([thing("two")], [], 2)
    await writer.write([thing("two")], [], 2)


async def test_an_error_holds_no_object(inventory, database_url):
    writer = await fill(inventory, "a", CONFIG_MAP, [thing("one", metadata={"uid": "private"})])
    sql(database_url, "CREATE UNIQUE INDEX in_the_way ON inventory_objects (uid)")
    with pytest.raises(InventoryError, match=r"(?i)unique") as failure:
        await writer.write([thing("two", metadata={"uid": "private"})], [], 2)
    assert "private" not in str(failure.value)
    assert failure.value.__context__ is None


async def test_an_error_holds_no_password(postgres_server):
    url = sa.make_url(postgres_server.url).set(password="hunter2", query={"sslmode": "disable"})
    async with closing(Inventory(url.render_as_string(hide_password=False))) as inventory:
        with pytest.raises(InventoryError, match="authentication failed") as failure:
            await inventory.migrate()
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize(
    "url",
    [
        "",
        "hunter2",
        "sqlite://",
        "sqlite:///:memory:",
        "mysql://me:hunter2@127.0.0.1/db",
        "postgresql://me:hunter2/db",
        "postgresql://me:a@hunter2@127.0.0.1/db",
    ],
)
def test_a_bad_url_is_refused_without_being_quoted(url):
    with pytest.raises(InventoryError) as failure:
        Inventory(url)
    assert "hunter2" not in str(failure.value)


def test_a_missing_driver_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "sandfleet.inventory.postgres", raising=False)
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(InventoryError, match=r"sandfleet\[postgres\]"):
        Inventory("postgresql://127.0.0.1/db")

"""The inventory behind a real PgBouncer in transaction mode, where clients share each server connection."""

import os
import socket
import subprocess
from pathlib import Path

import pytest
import sqlalchemy as sa

from sandfleet.devstack.which import which
from sandfleet.inventory.model import InventoryError
from sandfleet.inventory.query import Cursor, Query
from sandfleet.inventory.reader import InventoryReader
from sandfleet.inventory.store import Inventory
from tests.support.backends import empty_database
from tests.support.inventories import CONFIG_MAP, closing, fill, sql, thing
from tests.support.nats_servers import free_ports
from tests.support.waiting import eventually

CONFIG = """\
[databases]
pooled = host={url.host} port={url.port} dbname={url.database} user={url.username} password={url.password}
[pgbouncer]
listen_addr = ::1
listen_port = {port}
unix_socket_dir =
auth_type = any
pool_mode = transaction
default_pool_size = 1
"""
SETTINGS = "SELECT name, setting FROM pg_settings WHERE source = 'session' AND name != 'application_name'"


@pytest.fixture
async def pooled_url(postgres_server, tmp_path):
    program, [port] = Path(which("pgbouncer")), free_ports(1)

    def is_listening():
        assert pooler.poll() is None
        with socket.socket(socket.AF_INET6) as probe:
            return probe.connect_ex(("::1", port)) == 0

    with empty_database(postgres_server) as url:
        (tmp_path / "pgbouncer.ini").write_text(CONFIG.format(url=sa.make_url(url), port=port))
        command = [program, *(["--user=nobody"] if os.geteuid() == 0 else []), tmp_path / "pgbouncer.ini"]
        with subprocess.Popen(command, env={"LD_LIBRARY_PATH": str(program.parents[1] / "lib")}) as pooler:
            try:
                await eventually(is_listening)
                yield f"postgresql://anyone@[::1]:{port}/pooled"
            finally:
                pooler.kill()


async def test_writers_and_readers_share_a_connection_and_leave_nothing_in_it(pooled_url):
    query = Query(sources=[("a", CONFIG_MAP.resource)])
    async with (
        closing(Inventory(pooled_url)) as inventory,
        closing(InventoryReader(pooled_url)) as reader,
        closing(InventoryReader(pooled_url)) as second_reader,
    ):
        await inventory.migrate()
        writer = await fill(inventory, "a", CONFIG_MAP, [])
        version = (await reader.catalog()).head.version
        for count in range(1, 10):  # The driver would prepare a statement at its sixth use.
            await writer.write([thing(f"thing-{count}")], [], count)
            for each in (reader, second_reader):
                assert len((await each.page(query, Cursor(), limit=100, max_bytes=1 << 20)).objects) == count
                assert (
                    len((await each.changes(CONFIG_MAP.resource, version, max_bytes=1 << 20)).changes)
                    == count
                )
        with pytest.raises(InventoryError, match="read-only"):
            await reader._database.read(lambda c: c.exec_driver_sql("DELETE FROM inventory_objects"))
    assert sql(pooled_url, SETTINGS) == []
    assert sql(pooled_url, "SELECT name FROM pg_prepared_statements") == []

"""Brings a database to the newest schema that this release knows."""

import threading
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import Connection, MetaData, Table, inspect

from sandfleet.inventory.catalog import SCHEMA_REVISION
from sandfleet.inventory.model import InventoryError
from sandfleet.inventory.schema import VERSION_TABLE, metadata

LOCK_SECONDS = 60

# Alembic keeps the running migration in module globals.
_alembic = threading.Lock()


def upgrade(connection: Connection) -> None:
    """The caller holds a transaction and the database's lock on migrations."""
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
    if not _alembic.acquire(timeout=LOCK_SECONDS):
        raise InventoryError("another migration in this process has not ended")
    try:
        scripts = ScriptDirectory.from_config(config)
        tables = inspect(connection).get_table_names()
        current = connection.scalar(SCHEMA_REVISION) if VERSION_TABLE in tables else None
        if current and current not in {script.revision for script in scripts.walk_revisions()}:
            return
        present = metadata.tables.keys() & tables
        is_newest = current == scripts.get_current_head()
        if is_newest and present == metadata.tables.keys():
            return
        if is_newest or not current:
            # What a partial wipe left cannot be trusted, and the clusters still have it all.
            for name in (*present, VERSION_TABLE):
                Table(name, MetaData()).drop(connection, checkfirst=True)
        command.upgrade(config, "head")
    finally:
        _alembic.release()

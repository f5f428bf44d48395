"""The check that spares cluster-synchro loading Alembic knows the newest migration."""

from pathlib import Path

from alembic.script import ScriptDirectory

from sandfleet.inventory import migrations
from sandfleet.inventory.catalog import NEWEST_REVISION


def test_a_database_is_taken_for_migrated_only_after_the_last_migration():
    assert ScriptDirectory(str(Path(migrations.__file__).parent)).get_heads() == [NEWEST_REVISION]

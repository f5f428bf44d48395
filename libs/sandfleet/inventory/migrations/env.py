"""Run by Alembic, inside the transaction that `sandfleet.inventory.upgrade` holds."""

from alembic import context

from sandfleet.inventory.schema import VERSION_TABLE

context.configure(connection=context.config.attributes["connection"], version_table=VERSION_TABLE)
context.run_migrations()

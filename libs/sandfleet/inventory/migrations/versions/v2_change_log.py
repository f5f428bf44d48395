"""The change log, from which watches are served."""

import time

import sqlalchemy as sa
from alembic import op

revision = "2"
down_revision = "1"

ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    # Restoring a dump of the first schema leaves these behind.
    for name in ("inventory_log_head", "inventory_log"):
        op.drop_table(name, if_exists=True)
    head = op.create_table(
        "inventory_log_head",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("logged_bytes", sa.BigInteger, nullable=False),
        sa.Column("newest_source", sa.BigInteger, nullable=False),
    )
    log = op.create_table(
        "inventory_log",
        sa.Column("version", ROW_ID, primary_key=True, autoincrement=False),
        sa.Column("resource", sa.Text, nullable=False),
        sa.Column("object_id", sa.BigInteger, nullable=False),
        sa.Column("objects", sa.Integer, nullable=False),
        sa.Column("is_deletion", sa.Boolean, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("logged_bytes", sa.BigInteger, nullable=False),
        sa.Column("old_body", sa.Text),
    )
    where = sa.text("old_body IS NOT NULL")
    op.create_index(
        "inventory_log_object", log.name, ["object_id", "version"], sqlite_where=where, postgresql_where=where
    )
    if op.get_bind().dialect.name == "postgresql":
        op.execute(f"ALTER TABLE {log.name} SET (toast_tuple_target = 8160)")
    start = {"version": time.time_ns(), "logged_bytes": 0}
    op.execute(head.insert().values(id=1, newest_source=0, **start))
    op.execute(log.insert().values(resource="", object_id=0, objects=1, is_deletion=False, size=0, **start))

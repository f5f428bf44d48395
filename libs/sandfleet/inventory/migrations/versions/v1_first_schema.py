"""Clusters, sources, objects and the index of their labels."""

import sqlalchemy as sa
from alembic import op

revision = "1"
down_revision = None

KEY = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")
ROW_ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "inventory_clusters",
        sa.Column("name", KEY, primary_key=True),
        sa.Column("uid", sa.Text, nullable=False),
        sa.Column("problem", sa.Text),
        sa.Column("checked_at", sa.Double, nullable=False),
    )
    op.create_table(
        "inventory_sources",
        sa.Column("id", sa.Integer, primary_key=True),
        sa.Column("cluster", KEY, nullable=False),
        sa.Column("resource", KEY, nullable=False),
        sa.Column("type", sa.Text, nullable=False),
        sa.Column("complete", sa.Boolean, nullable=False),
        sa.Column("problem", sa.Text),
        sa.Column("writer", sa.Text, nullable=False),
        sa.Column("position", sa.BigInteger, nullable=False),
        sa.Column("writes", sa.BigInteger, nullable=False),
        sa.Column("next_object_id", sa.BigInteger, nullable=False),
    )
    op.create_index("inventory_sources_key", "inventory_sources", ["cluster", "resource"], unique=True)
    objects = "inventory_objects"
    op.create_table(
        objects,
        sa.Column("id", ROW_ID, primary_key=True, autoincrement=False),
        sa.Column("resource", KEY, nullable=False),
        sa.Column("cluster", KEY, nullable=False),
        sa.Column("namespace", KEY, nullable=False),
        sa.Column("name", KEY, nullable=False),
        sa.Column("uid", KEY, nullable=False),
        sa.Column("owner_uid", KEY),
        sa.Column("created_at", sa.BigInteger, nullable=False),
        sa.Column("resource_version", sa.BigInteger, nullable=False),
        sa.Column("digest", sa.BigInteger, nullable=False),
        sa.Column("size", sa.Integer, nullable=False),
        sa.Column("labels", KEY, nullable=False),
        sa.Column("body", KEY, nullable=False),
    )
    op.create_index(f"{objects}_key", objects, ["resource", "cluster", "namespace", "name"], unique=True)
    op.create_index(f"{objects}_uid", objects, ["uid"])
    for name, columns, where in (
        ("name", ["name"], sa.text("size >= 0")),
        ("owner", ["owner_uid"], sa.text("owner_uid IS NOT NULL")),
        ("age", ["resource", "created_at"], sa.text("created_at >= 0")),
    ):
        op.create_index(f"{objects}_{name}", objects, columns, sqlite_where=where, postgresql_where=where)
    op.create_table(
        "inventory_labels",
        sa.Column("key_hash", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("value_hash", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("object_id", sa.BigInteger, primary_key=True, autoincrement=False),
        sqlite_with_rowid=False,
    )
    if op.get_bind().dialect.name == "postgresql":
        # Compressing an object that fits in a page would cost more than the rest of its write.
        op.execute(f"ALTER TABLE {objects} SET (toast_tuple_target = 8160)")

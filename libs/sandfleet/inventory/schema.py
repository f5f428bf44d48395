"""The tables as the newest migration leaves them."""

from sqlalchemy import BigInteger, Boolean, Column, Double, Index, Integer, MetaData, Table, Text, text

VERSION_TABLE = "inventory_version"
IDS_PER_SOURCE = 1 << 36

# Sorted byte by byte, as SQLite does, whatever the server's locale.
KEY = Text().with_variant(Text(collation="C"), "postgresql")
# Only a key of type INTEGER is SQLite's own row id.
ROW_ID = BigInteger().with_variant(Integer(), "sqlite")

# True of every row. Only a query that states one is allowed its index, which keeps a planner without
# statistics from taking that index for a look-up by the whole key.
BY_AGE = text("created_at >= 0")
BY_NAME = text("size >= 0")
HAS_OWNER = text("owner_uid IS NOT NULL")
HAS_OLD = text("old_body IS NOT NULL")

metadata = MetaData()

clusters = Table(
    "inventory_clusters",
    metadata,
    Column("name", KEY, primary_key=True),
    Column("uid", Text, nullable=False),
    Column("problem", Text),
    Column("checked_at", Double, nullable=False),
)

sources = Table(
    "inventory_sources",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("cluster", KEY, nullable=False),
    Column("resource", KEY, nullable=False),
    Column("type", Text, nullable=False),
    Column("complete", Boolean, nullable=False),
    Column("problem", Text),
    # The fence: who may write, and what it has written. A position may repeat; the count does not.
    Column("writer", Text, nullable=False),
    Column("position", BigInteger, nullable=False),
    Column("writes", BigInteger, nullable=False),
    Column("next_object_id", BigInteger, nullable=False),
    Index("inventory_sources_key", "cluster", "resource", unique=True),
)

objects = Table(
    "inventory_objects",
    metadata,
    # A source numbers its own rows, from its id times IDS_PER_SOURCE.
    Column("id", ROW_ID, primary_key=True, autoincrement=False),
    Column("resource", KEY, nullable=False),
    Column("cluster", KEY, nullable=False),
    Column("namespace", KEY, nullable=False),
    Column("name", KEY, nullable=False),
    Column("uid", KEY, nullable=False),
    Column("owner_uid", KEY),
    Column("created_at", BigInteger, nullable=False),
    Column("resource_version", BigInteger, nullable=False),
    Column("digest", BigInteger, nullable=False),
    Column("size", Integer, nullable=False),
    Column("labels", KEY, nullable=False),
    Column("body", KEY, nullable=False),
    Index("inventory_objects_key", "resource", "cluster", "namespace", "name", unique=True),
    Index("inventory_objects_name", "name", sqlite_where=BY_NAME, postgresql_where=BY_NAME),
    Index("inventory_objects_uid", "uid"),
    Index("inventory_objects_owner", "owner_uid", sqlite_where=HAS_OWNER, postgresql_where=HAS_OWNER),
    Index("inventory_objects_age", "resource", "created_at", sqlite_where=BY_AGE, postgresql_where=BY_AGE),
)

# Hashes may collide, so this only proposes objects; their `labels` column decides.
labels = Table(
    "inventory_labels",
    metadata,
    Column("key_hash", Integer, primary_key=True, autoincrement=False),
    Column("value_hash", Integer, primary_key=True, autoincrement=False),
    Column("object_id", BigInteger, primary_key=True, autoincrement=False),
    sqlite_with_rowid=False,
)

# One row, whose lock makes writers commit in the order of their versions.
log_head = Table(
    "inventory_log_head",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("version", BigInteger, nullable=False),
    Column("logged_bytes", BigInteger, nullable=False),
    # The version at which a source was last created.
    Column("newest_source", BigInteger, nullable=False),
)

# An entry holds what a change destroyed. What it made is in the object's next entry, or else in its row.
log = Table(
    "inventory_log",
    metadata,
    # One entry stands for a run of added objects. Their ids and versions count up to these two.
    Column("version", ROW_ID, primary_key=True, autoincrement=False),
    # Empty where the log starts, and where a source was created.
    Column("resource", Text, nullable=False),
    Column("object_id", BigInteger, nullable=False),
    Column("objects", Integer, nullable=False),
    Column("is_deletion", Boolean, nullable=False),
    # The most that a reader fetches for one of its objects.
    Column("size", Integer, nullable=False),
    # The size of this entry and of all that there have been before it.
    Column("logged_bytes", BigInteger, nullable=False),
    Column("old_body", Text),
    Index("inventory_log_object", "object_id", "version", sqlite_where=HAS_OLD, postgresql_where=HAS_OLD),
)

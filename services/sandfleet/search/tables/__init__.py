"""Objects as the tables that kubectl prints, with a first column for the cluster."""

from sandfleet.search.tables.table import collection_table, table_for

__all__ = ["collection_table", "table_for"]

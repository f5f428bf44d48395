"""`sandfleet search`, and its client of the search service."""

"""E2B's template API, as a client of the template builder and the snapshot keeper."""

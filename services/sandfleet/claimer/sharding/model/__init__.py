"""The decisions of sharding, with no I/O."""

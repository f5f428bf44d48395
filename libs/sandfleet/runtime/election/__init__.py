"""Which replica of a service is active, and for which shard."""

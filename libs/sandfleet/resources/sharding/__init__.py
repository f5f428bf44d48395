"""Which namespaces belong to which shard."""

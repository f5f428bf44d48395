"""A sidecar that shows an unmodified operator one shard of its cluster."""

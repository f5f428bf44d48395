from pydantic import Field

from sandfleet.runtime.settings import ShardSettings


class PoolScalerSettings(ShardSettings):
    workers: int = Field(default=3, ge=1, le=64)
    """How many pools are reconciled at once, in each cluster."""
    initial_batch_size: int = Field(default=16, ge=1, le=256)
    """How many sandboxes a pool's first batch creates or deletes.
    After a batch succeeds, the next is twice as large."""
    start_seconds: float = Field(default=300, ge=1)
    """A sandbox that is not ready for this long is replaced. Waiting for quota or a node does not count."""
    trust_seconds: float = Field(default=10, ge=1)
    """A rollout goes on once a sandbox of the new revision has stayed ready for this long."""

"""What claimers tell the pool autoscaler of the claims on each pool. Not part of the contract."""

from pydantic import Field

from sandfleet.messages.base import Model
from sandfleet.messages.subjects import INTERNAL

SUBJECT = f"{INTERNAL}.demand"
REPORT_SECONDS = 1
# A claimer that has not repeated a pool's `waiting` for this long is gone, and so is the count.
WAITING_LASTS_SECONDS = 3 * REPORT_SECONDS


class PoolDemand(Model):
    """The claims on one pool in one cluster, as one claimer saw them."""

    namespace: str
    """In the hub, also if `cluster` is a member."""
    pool: str
    cluster: str
    """Where the claims were served. Those without a sandbox count in the cluster that they prefer."""
    claims: int = 0
    """Since the last report. A claim counts as soon as it has found no stock, or has got a warm sandbox."""
    warm: int = 0
    """Those of `claims` that found a ready sandbox without waiting for one."""
    waiting: int = 0
    """Claims that now wait for a refill. Not those for which a sandbox is being created."""
    served: dict[str, int] = Field(default_factory=dict)
    """Sandboxes handed out since the last report, by owner."""


class DemandReport(Model):
    """Sent at once after a lull, then at least every second, and a last time when nobody waits."""

    claimer: str
    """Differs for each process. A pool's waiting claims are the sum over claimers."""
    pools: list[PoolDemand]

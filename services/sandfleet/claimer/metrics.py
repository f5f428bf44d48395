"""Each claim's own metrics, summed up for Prometheus."""

import time

from prometheus_client import Counter, Histogram

from sandfleet.messages.errors import Code
from sandfleet.messages.replies import ClaimMetrics

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

CLAIMS = Counter("sandfleet_claims", "Claims decided: claimed, or an error code.", ["result"])
RETRIES = Histogram("sandfleet_claim_retries", "Failed attempts per claim.", buckets=(0, 1, 2, 4, 8, 16, 32))
TOTAL = Histogram(
    "sandfleet_claim_total_seconds", "From submission to outcome.", ["result", "lock_type"], buckets=_SECONDS
)
WAIT = Histogram("sandfleet_claim_wait_seconds", "Waiting for stock and for a turn.", buckets=_SECONDS)
PICK_AND_LOCK = Histogram("sandfleet_claim_pick_and_lock_seconds", "Recording and locking.", buckets=_SECONDS)
WAIT_READY = Histogram(
    "sandfleet_claim_wait_ready_seconds", "Waiting for a locked sandbox.", buckets=_SECONDS
)
INIT_RUNTIME = Histogram("sandfleet_claim_init_runtime_seconds", "Initialising the agent.", buckets=_SECONDS)
VOLUME_MOUNT = Histogram("sandfleet_claim_volume_mount_seconds", "Mounting volumes.", buckets=_SECONDS)
RETRY_COST = Histogram("sandfleet_claim_retry_cost_seconds", "Spent on failed attempts.", buckets=_SECONDS)
for _result in ("claimed", *Code):
    CLAIMS.labels(_result)  # A rate misses the step with which a series begins.


def observe(result: str, metrics: ClaimMetrics) -> None:
    CLAIMS.labels(result).inc()
    TOTAL.labels(result, metrics.lock_type or "none").observe(metrics.total_seconds)
    RETRIES.observe(metrics.retries)
    WAIT.observe(metrics.wait_seconds)
    PICK_AND_LOCK.observe(metrics.pick_and_lock_seconds)
    WAIT_READY.observe(metrics.wait_ready_seconds)
    RETRY_COST.observe(metrics.retry_cost_seconds)
    if metrics.init_runtime_seconds:
        INIT_RUNTIME.observe(metrics.init_runtime_seconds)
    if metrics.volume_mount_seconds:
        VOLUME_MOUNT.observe(metrics.volume_mount_seconds)


class timed:
    """Adds the time that the block takes to one of a claim's metrics."""

    __slots__ = ("_field", "_metrics", "_started")

    def __init__(self, metrics: ClaimMetrics, field: str) -> None:
        self._metrics, self._field = metrics, field

    def __enter__(self) -> None:
        self._started = time.monotonic()

    def __exit__(self, *_: object) -> None:
        seconds = getattr(self._metrics, self._field) + time.monotonic() - self._started
        setattr(self._metrics, self._field, seconds)

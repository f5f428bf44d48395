"""Measures a claim from outside its protocol."""

import time

from sandfleet.claimer.model import steps
from sandfleet.claimer.model.claim_state import ClaimState
from sandfleet.messages.replies import ClaimMetrics


class Stopwatch:
    """Turns the steps that a run takes into the claim's metrics. The runner calls it around each step."""

    def __init__(self) -> None:
        self.metrics = ClaimMetrics()
        self._started = 0.0
        self._this_lock = 0.0
        self._failed_setups = 0.0

    def start(self) -> None:
        self._started = time.monotonic()

    def stop(self, step: steps.Work, state: ClaimState, *, raised: bool) -> None:
        metrics, seconds = self.metrics, time.monotonic() - self._started
        if state.seen.kubernetes_failed and raised:
            metrics.retries += 1
        if isinstance(step, steps.StoreIntent | steps.Lock):
            is_lost = isinstance(step, steps.Lock) and state.locks.is_lost(step.intent)
            metrics.pick_and_lock_seconds += seconds
            self._this_lock += seconds
            if raised or is_lost:
                metrics.retries += is_lost
                metrics.retry_cost_seconds += self._this_lock
            if raised or isinstance(step, steps.Lock):
                self._this_lock = 0
        elif isinstance(step, steps.AwaitReady):
            metrics.wait_ready_seconds += seconds
        elif isinstance(getattr(step, "then", step), steps.Abandon) and not state.record.intent:
            self._note_failed_setup()

    def _note_failed_setup(self) -> None:
        metrics = self.metrics
        setups = metrics.wait_ready_seconds + metrics.init_runtime_seconds + metrics.volume_mount_seconds
        metrics.retries += 1
        metrics.retry_cost_seconds += setups - self._failed_setups
        self._failed_setups = setups

"""OpenKruise's capacity policy, which steps a pool toward a number of available sandboxes."""

import math
from typing import NamedTuple

from sandfleet.pool_autoscaler.model.decision import Decision, Reason
from sandfleet.resources.schemas.autoscaler_models import CapacityPolicy, ScaleDownRules, ScaleUpRules

SAMPLE_SECONDS = 5
WINDOW_SAMPLES = 6
# These span half of the window.
MIN_SAMPLES = 4


class Counts(NamedTuple):
    available: int
    replicas: int


class Samples:
    """A pool's counts every 5 s. They are filled in afterwards, so a pool at rest needs no timer."""

    def __init__(self) -> None:
        self._samples: list[Counts] = []
        self._counts: Counts | None = None
        self.next_at = 0.0

    def observe(self, counts: Counts, now: float) -> None:
        if self._counts is None:
            self._counts, self.next_at = counts, now
        if now >= self.next_at:
            due = int((now - self.next_at) // SAMPLE_SECONDS) + 1
            self._samples = [*self._samples, *[self._counts] * min(due, WINDOW_SAMPLES)][-WINDOW_SAMPLES:]
            self.next_at += due * SAMPLE_SECONDS
        self._counts = counts

    @property
    def means(self) -> Counts | None:
        if len(self._samples) < MIN_SAMPLES:
            return None
        return Counts(*(int(sum(each) / len(each) + 0.5) for each in zip(*self._samples, strict=True)))

    @property
    def at_rest(self) -> bool:
        return len(self._samples) >= MIN_SAMPLES and all(each == self._counts for each in self._samples)


def step(policy: CapacityPolicy, means: Counts, size: int) -> Decision | None:
    """None within the band, and while the pool has yet to follow the last step."""
    available, replicas = means
    target, lower, upper = _band(policy, replicas)
    why = f"{available} available on average, and the target is {lower} to {upper}"
    if available < lower and size <= replicas:
        return Decision(replicas + max(target - available, 1), Reason.CAPACITY, why)
    if available > upper and size >= replicas:
        return Decision(max(replicas - (available - target), 0), Reason.CAPACITY, why)
    return None


def may_step_at(policy: CapacityPolicy, *, up: bool, stepped_at: float, stepped_down_at: float) -> float:
    if up:
        return stepped_at + (policy.scale_up or ScaleUpRules()).stabilization_window_seconds
    return stepped_down_at + (policy.scale_down or ScaleDownRules()).stabilization_window_seconds


def _band(policy: CapacityPolicy, replicas: int) -> tuple[int, int, int]:
    """The target, and the least and the most that may be available."""
    wanted, tolerance = policy.target_available, policy.tolerance
    target = wanted if isinstance(wanted, int) else _share(_percent(wanted), replicas)
    if isinstance(wanted, str) and isinstance(tolerance, str):
        lower, upper = (_share(_percent(wanted) + sign * _percent(tolerance), replicas) for sign in (-1, 1))
    else:
        slack = tolerance if isinstance(tolerance, int) else _share(_percent(tolerance), target)
        lower, upper = target - slack, target + slack
    return target, max(lower, 0), upper


def _percent(text: str) -> int:
    return int(text.removesuffix("%"))


def _share(percent: int, whole: int) -> int:
    return math.ceil(percent * whole / 100)

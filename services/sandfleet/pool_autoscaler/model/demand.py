"""The demand policy, for one pool in one cluster.

A claim is warm if the pool is larger than the number of claims within the last *lead*, which is the time
that a refill takes. So the size is a forecast of that number, plus a margin for chance.

The *excess* steers this toward the target. It counts the cold claims beyond those that the target allows.
Below zero, it narrows the margin. Well above, it keeps a *reserve* for bursts, which no forecast sees coming.
"""

import math
import statistics
from collections import deque

from sandfleet.messages.demand import WAITING_LASTS_SECONDS
from sandfleet.pool_autoscaler.model.arrivals import Arrivals, Peaks
from sandfleet.pool_autoscaler.model.decision import Decision, Reason
from sandfleet.resources.schemas.autoscaler_models import DemandPolicy

ASSUMED_READY_SECONDS = 5
MAX_READY_SECONDS = 300
READY_SAMPLES = 15
# From a claim until the pool scaler has created its replacement.
REFILL_DELAY_SECONDS = 0.1
TICK_SECONDS = 1

# The latest rate is that of one lead, but of no less than this, since reports are a second apart.
MIN_WINDOW_SECONDS = 1.5
AVERAGE_WINDOWS = 3
INSTANTS_IN_WINDOW = 8
# A latest rate this many standard deviations from the average is a change, and not chance.
CHANGE_DEVIATIONS = 1.5
# The widest margin, as a multiple of what a known and steady rate would need.
MAX_MARGIN = 2.2
# Of the cold claims that the target allows. Aiming at all of them would miss it half of the time.
AIM = 0.75
# The excess at which no margin is left, and at which the reserve begins, in peaks.
NO_MARGIN_PEAKS = -5
RESERVE_PEAKS = 0.5
# A smaller fall is not worth a write.
STEP_DOWN = 0.9


class Demand:
    """What is known of a pool's recent claims, and the size that follows."""

    def __init__(self, policy: DemandPolicy, ready_seconds: float | None = None) -> None:
        self.policy = policy
        self.ready_seconds = ready_seconds
        self._ready_samples: deque[float] = deque(maxlen=READY_SAMPLES)
        self._arrivals = Arrivals()
        self._peaks = Peaks()
        self._waiting: dict[str, tuple[int, float]] = {}
        self._forecasts: deque[tuple[int, float]] = deque()
        self._ceiling = math.inf
        """The last forecast, until more claims come. Silence is no reason to grow."""
        self._excess = 0.0
        self._used_at = -math.inf

    @property
    def waiting(self) -> int:
        return sum(count for count, _ in self._waiting.values())

    @property
    def _lead(self) -> float:
        ready = ASSUMED_READY_SECONDS if self.ready_seconds is None else self.ready_seconds
        return ready + REFILL_DELAY_SECONDS

    @property
    def _window(self) -> float:
        return max(self._lead, MIN_WINDOW_SECONDS)

    def adopt(self, size: int, now: float) -> None:
        """Takes over a pool whose past is unknown. Its size counts as a reserve that was just needed."""
        self._used_at, self._excess = now, size * (1 + RESERVE_PEAKS)
        self._peaks.assume_repeated(size, now)

    def note_ready(self, seconds: float) -> None:
        """The median is not moved by one slow pull of an image."""
        self._ready_samples.append(min(seconds, MAX_READY_SECONDS))
        self.ready_seconds = statistics.median(self._ready_samples)

    def note_use(self, now: float) -> None:
        """For claims that say nothing of the size that is needed."""
        self._used_at = now

    def note_waiting(self, claimer: str, count: int, now: float) -> None:
        self._waiting.pop(claimer, None)
        if count:
            self._waiting[claimer], self._used_at = (count, now), now

    def note_claims(self, claims: int, warm: int, now: float) -> None:
        if claims <= 0:
            return
        self._forget(now)
        self._used_at, self._ceiling = now, math.inf
        self._arrivals.add(claims, now, self._window / INSTANTS_IN_WINDOW)
        self._peaks.add(claims, now, self._lead)
        allowed = claims * AIM * (1 - self.policy.target_warm_percent / 100)
        # Bounded, or a pool that cannot grow would run up a debt without end.
        least, most = NO_MARGIN_PEAKS * self._peaks.highest, (1 + RESERVE_PEAKS) * self._peaks.highest
        self._excess = min(max(self._excess + claims - warm - allowed, least), most)

    def decide(self, size: int, now: float) -> Decision:
        """`size` is the pool's present one."""
        self._forget(now)
        idle_seconds = self.policy.scale_to_zero_after_seconds
        waiting = self.waiting
        if not waiting and now >= self._used_at + idle_seconds:
            return Decision(0, Reason.IDLE, f"no claim in the last {idle_seconds} s")
        rate = self._arrivals.rate(self._window, now)
        needed, reserve = max(self._forecast(rate, now) + waiting, 1), self._reserve()
        why = f"{rate:.1f} claims a second, {waiting} waiting, {self._lead:.1f} s to refill"
        if reserve > needed:
            needed, why = reserve, f"{why}, and {reserve} in reserve for bursts"
        return Decision(size if size * STEP_DOWN < needed < size else needed, Reason.DEMAND, why)

    def next_change_at(self, now: float) -> float | None:
        """When time alone may change the last decision. None for a pool that is idle."""
        idle_seconds = self.policy.scale_to_zero_after_seconds
        idle_at = self._used_at + idle_seconds
        if self._waiting:
            return now + TICK_SECONDS
        if now >= idle_at:
            return None
        if self._forecasts and self._forecasts[0][0] > 1:
            return min(now + TICK_SECONDS, idle_at)
        return min(self._peaks.oldest_at + idle_seconds, idle_at) if self._reserve() > 1 else idle_at

    def _forecast(self, rate: float, now: float) -> int:
        latest = rate * self._lead
        average = self._arrivals.rate(AVERAGE_WINDOWS * self._window, now) * self._lead
        deviation = math.sqrt(max(average * self._lead / self._window, 1))
        has_changed = abs(latest - average) > CHANGE_DEVIATIONS * deviation
        if has_changed and latest < average:
            self._forecasts.clear()
        expected = latest if has_changed else (latest + average) / 2
        self._ceiling = min(expected + self._margin() * math.sqrt(expected), self._ceiling)
        return self._held(math.ceil(self._ceiling), now)

    def _margin(self) -> float:
        """In standard deviations."""
        narrowed = self._excess / (NO_MARGIN_PEAKS * max(self._peaks.highest, 1))
        steady = statistics.NormalDist().inv_cdf(self.policy.target_warm_percent / 100)
        return MAX_MARGIN * steady * (1 - min(max(narrowed, 0), 1))

    def _held(self, forecast: int, now: float) -> int:
        """The highest of the window's forecasts, so that chance deletes no sandbox that is wanted next."""
        while self._forecasts and self._forecasts[-1][0] <= forecast:
            self._forecasts.pop()
        self._forecasts.append((forecast, now))
        while self._forecasts[0][1] <= now - self._window:
            self._forecasts.popleft()
        return self._forecasts[0][0]

    def _reserve(self) -> int:
        """No more than has been claimed within a lead twice, since one burst is no pattern."""
        repeated = self._peaks.repeated
        return min(math.ceil(self._excess - RESERVE_PEAKS * repeated), repeated)

    def _forget(self, now: float) -> None:
        self._arrivals.forget(now - AVERAGE_WINDOWS * self._window)
        self._peaks.forget(now - self.policy.scale_to_zero_after_seconds)
        if not self._peaks.highest:
            self._excess = 0
        for claimer, (_, at) in list(self._waiting.items()):
            if now >= at + WAITING_LASTS_SECONDS:
                del self._waiting[claimer]

"""One pool's stock and claims over the last hour. Pure. A step in which nothing happens takes no room."""

import math
from collections import deque
from dataclasses import dataclass
from datetime import UTC, datetime

from sandfleet.messages.activity import HISTORY_SECONDS, PoolHistory
from sandfleet.messages.demand import WAITING_LASTS_SECONDS

STEP_SECONDS = 5
MAX_STEPS = 90


@dataclass(slots=True)
class _Step:
    start: int
    available: int
    least: int
    desired: int
    warm: int = 0
    cold: int = 0
    waiting: int = 0


class History:
    def __init__(self, now: float, *, available: int, desired: int) -> None:
        self._steps = deque([_Step(_start_of(now, STEP_SECONDS), available, available, desired)])
        self._waiting: dict[object, tuple[int, float]] = {}

    def add_stock(self, now: float, *, available: int, desired: int) -> None:
        """By how much they have changed."""
        step = self._step_at(now)
        step.available += available
        step.least = min(step.least, step.available)
        step.desired += desired

    def add_claims(self, now: float, reporter: object, *, warm: int, cold: int, waiting: int) -> None:
        """`waiting` replaces what that reporter last said."""
        lasting = {who: said for who, said in self._waiting.items() if now - said[1] < WAITING_LASTS_SECONDS}
        self._waiting = lasting | {reporter: (waiting, now)}
        step = self._step_at(now)
        step.warm += warm
        step.cold += cold
        step.waiting = max(step.waiting, sum(count for count, _ in self._waiting.values()))

    def forget_old(self, now: float) -> None:
        """The last step before the hour says what the stock then was."""
        while len(self._steps) > 1 and self._steps[1].start < now - HISTORY_SECONDS - 60:
            self._steps.popleft()

    def is_idle(self, since: float) -> bool:
        """Whether it has been empty and unasked for."""
        last = self._steps[-1]
        is_untouched = len(self._steps) == 1 and not (last.warm or last.cold)
        return not (last.available or last.desired) and (is_untouched or last.start + STEP_SECONDS < since)

    def view(self, now: float, seconds: float) -> PoolHistory:
        length = STEP_SECONDS * math.ceil(seconds / STEP_SECONDS / MAX_STEPS)
        count = math.ceil(seconds / length)
        first = _start_of(max(now, self._steps[-1].start), length) - (count - 1) * length
        merged: list[_Step | None] = []
        steps, last = deque(self._steps), None
        for start in range(first, first + count * length, length):
            while steps and steps[0].start < start:
                last = steps.popleft()
            within = []
            while steps and steps[0].start < start + length:
                within.append(steps.popleft())
            least = [step.least for step in within] + ([last.available] if last else [])
            if last := within[-1] if within else last:
                warm, cold = sum(step.warm for step in within), sum(step.cold for step in within)
                waiting = max((step.waiting for step in within), default=0)
                merged.append(_Step(start, last.available, min(least), last.desired, warm, cold, waiting))
            else:
                merged.append(None)
        return PoolHistory(
            start=datetime.fromtimestamp(first, UTC),
            step_seconds=length,
            least_available=[step.least if step else None for step in merged],
            desired=[step.desired if step else None for step in merged],
            warm=[step.warm if step else None for step in merged],
            cold=[step.cold if step else None for step in merged],
            waiting=[step.waiting if step else None for step in merged],
        )

    def _step_at(self, now: float) -> _Step:
        last, start = self._steps[-1], _start_of(now, STEP_SECONDS)
        if start > last.start:
            self._steps.append(_Step(start, last.available, last.available, last.desired))
        return self._steps[-1]


def _start_of(time: float, length: int) -> int:
    return int(time // length) * length

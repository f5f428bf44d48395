"""A pool's recent claims: their rate, and their peaks."""

import math
from collections import deque
from dataclasses import dataclass

from sandfleet.messages.demand import REPORT_SECONDS


@dataclass(slots=True)
class _Interval:
    """From one report to another, with the claims of both and of those between."""

    first: float
    last: float
    claims: int

    def add(self, claims: int, now: float) -> None:
        self.last, self.claims = now, self.claims + claims


class Arrivals:
    """Claims by the instant at which they came."""

    def __init__(self) -> None:
        self._instants: deque[_Interval] = deque()

    def add(self, claims: int, now: float, instant_seconds: float) -> None:
        if self._instants and now < self._instants[-1].first + instant_seconds:
            self._instants[-1].add(claims, now)
        else:
            self._instants.append(_Interval(now, now, claims))

    def forget(self, before: float) -> None:
        while self._instants and self._instants[0].last < before - REPORT_SECONDS:
            self._instants.popleft()

    def rate(self, seconds: float, now: float) -> float:
        """Claims a second. One batch is no rate, so no instant counts for more than the second busiest."""
        if len(self._instants) < 2:
            return 0
        most = sorted(each.claims for each in self._instants)[-2]
        # The latest claims are yet to be reported, so a short silence says nothing.
        since = max(self._instants[-1].last, now - REPORT_SECONDS) - seconds
        total, previous = 0.0, -math.inf
        for each in self._instants:
            if each.last > since:
                spread_over = min(max(each.last - previous, 0.001), REPORT_SECONDS)
                total += min(each.claims, most) * min((each.last - since) / spread_over, 1)
            previous = each.last
        return total / seconds


class Peaks:
    """The most claims that have come within a short time."""

    def __init__(self) -> None:
        self._peaks: list[_Interval] = []

    def add(self, claims: int, now: float, within_seconds: float) -> None:
        if self._peaks and now < self._peaks[-1].first + within_seconds:
            self._peaks[-1].add(claims, now)
        else:
            self._peaks.append(_Interval(now, now, claims))

    def assume_repeated(self, claims: int, now: float) -> None:
        self._peaks = [_Interval(-math.inf, now, claims), _Interval(-math.inf, now, claims)]

    def forget(self, before: float) -> None:
        """Also those that two later ones reach, which can never again be among the highest two."""
        kept: list[_Interval] = []
        second, first = 0, 0
        for peak in reversed(self._peaks):
            if peak.last > before and peak.claims > second:
                kept.append(peak)
                second, first = sorted((first, peak.claims))
        self._peaks = kept[::-1]

    @property
    def highest(self) -> int:
        return max((peak.claims for peak in self._peaks), default=0)

    @property
    def repeated(self) -> int:
        """The highest that has been reached twice."""
        return sorted(peak.claims for peak in self._peaks)[-2] if len(self._peaks) > 1 else 0

    @property
    def oldest_at(self) -> float:
        return self._peaks[0].last

"""Streams that a connection cannot write to although NATS answers, as after its disk was full."""

import time
from typing import NamedTuple

from sandfleet.bus.errors import BusError, Refused

FAILURES_IN_A_ROW = 2
FORGOTTEN_AFTER_SECONDS = 60
_NO_STORAGE = (10002, 10023, 10047)  # in the account, in the server, for a reservation


class _Failure(NamedTuple):
    in_a_row: int
    at: float
    error: str


class FailingWrites:
    def __init__(self) -> None:
        self._failures: dict[str, _Failure] = {}

    def note_failure(self, subject: str, error: BusError) -> None:
        is_unanswered = type(error) is BusError
        if is_unanswered or (isinstance(error, Refused) and error.code in _NO_STORAGE):
            before = self._failures.get(family := _family(subject))
            self._failures[family] = _Failure(
                before.in_a_row + 1 if before else 1, time.monotonic(), str(error)
            )

    def note_success(self, subject: str) -> None:
        if self._failures:
            self._failures.pop(_family(subject), None)

    def errors(self) -> list[str]:
        since = time.monotonic() - FORGOTTEN_AFTER_SECONDS
        return [f.error for f in self._failures.values() if f.in_a_row >= FAILURES_IN_A_ROW and f.at > since]


def _family(subject: str) -> str:
    """Stands for the stream, which a failed write does not name. An event's third token is its owner."""
    tokens = subject.split(".")
    return ".".join(tokens[: 2 if tokens[1:2] in (["events"], ["audit"]) else 3])

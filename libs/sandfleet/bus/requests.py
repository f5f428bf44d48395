"""Requests that wait for their replies, which all arrive on one subscription."""

import asyncio
import secrets
from collections.abc import Callable

from nats.aio.msg import Msg

from sandfleet.bus.errors import BusError


class Exchange:
    """Requests that were sent together, and share one timer and one wake-up."""

    __slots__ = ("over", "replies", "subjects")

    def __init__(self, subjects: list[str]) -> None:
        self.subjects = subjects
        self.replies: dict[int, Msg] = {}
        """By the request's position."""
        self.over: asyncio.Future[BusError | None] = asyncio.get_running_loop().create_future()

    def end(self, error: BusError | None = None) -> None:
        if not self.over.done():
            self.over.set_result(error)

    def time_out(self) -> None:
        late = next((each for at, each in enumerate(self.subjects) if at not in self.replies), "")
        self.end(BusError(f"{late}: nats: timeout"))


class Requests:
    def __init__(self, inbox: str) -> None:
        self.subscription_subject = f"{inbox}.*"
        self._inbox = inbox
        self._waiting: dict[str, tuple[Exchange, int]] = {}

    def expect(self, exchange: Exchange) -> list[str]:
        """Its reply subjects, which nobody can guess from those of another exchange."""
        stem = f"{self._inbox}.{secrets.token_hex(8)}"
        reply_subjects = [f"{stem}{position}" for position in range(len(exchange.subjects))]
        for position, subject in enumerate(reply_subjects):
            self._waiting[subject] = exchange, position
        return reply_subjects

    def forget(self, reply_subjects: list[str]) -> None:
        for subject in reply_subjects:
            self._waiting.pop(subject, None)

    def receive(self, reply: Msg) -> None:
        if waiting := self._waiting.pop(reply.subject, None):
            exchange, position = waiting
            exchange.replies[position] = reply
            if len(exchange.replies) == len(exchange.subjects):
                exchange.end()

    def fail(self, error_for: Callable[[str], BusError | None]) -> None:
        """Ends each exchange for one of whose subjects there is an error."""
        for exchange, position in self._waiting.values():
            if error := error_for(exchange.subjects[position]):
                exchange.end(error)

"""A claim's place in the queues of a pool that has stock in several clusters. No I/O."""

from collections.abc import Callable, Sequence
from typing import Self

from sandfleet.claimer.scheduling.stock import Stock, Ticket
from sandfleet.resources.sandboxes.sandbox import Sandbox

Place = tuple[Stock, str]
"""A cluster's stock, and the id of the pool there."""


class MultiClusterTicket:
    """Queues in the first cluster that has more warm sandboxes than waiting claims, or else in all.

    It queues for the length of a `with` block.
    """

    def __init__(self, places: Sequence[Place], ticket: Ticket) -> None:
        self._wake: Callable[[], None] = ticket.wake
        spare = next(
            ([each] for each in places if each[0].available(each[1]) > each[0].waiting(each[1])), None
        )
        self.is_covered = spare is not None
        """Whether there is a warm sandbox for it, after those of the claims before it."""
        self.is_in_every_queue = not spare or len(places) == 1
        # If its one cluster runs out after all, the claim must look elsewhere.
        waits, speculates = (
            self.is_in_every_queue and each for each in (ticket.waits_for_refill, ticket.speculates)
        )
        self._tickets = [
            (stock, Ticket(ticket.owner, pool_id, ticket.submitted_at, waits, self._on_wake, speculates))
            for stock, pool_id in spare or places
        ]
        self._joined = 0
        self._is_nowhere_to_wait = not places and not ticket.waits_for_refill

    @property
    def candidate(self) -> Sandbox | None:
        return next((ticket.candidate for _, ticket in self._tickets if ticket.candidate), None)

    @property
    def woken(self) -> bool:
        if not self._tickets:
            return self._is_nowhere_to_wait
        return self.candidate is not None or all(ticket.woken for _, ticket in self._tickets)

    @property
    def has_stock(self) -> bool:
        return any(stock.available(ticket.pool_id) for stock, ticket in self._tickets)

    def __enter__(self) -> Self:
        for stock, ticket in self._tickets:
            if not self.candidate:
                stock.join(ticket)
                self._joined += 1
        return self

    def __exit__(self, *_: object) -> None:
        for stock, ticket in reversed(self._tickets[: self._joined]):
            stock.leave(ticket)

    def _on_wake(self) -> None:
        if self.candidate:
            for stock, ticket in self._tickets:
                if not ticket.woken:
                    stock.withdraw(ticket)
        if self.woken:
            self._wake()

"""Matches waiting claims with warm sandboxes. No I/O: stock and freed turns are what wake a claim."""

import random
import time
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice, takewhile

from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.resources.sandbox import Sandbox

# Picking at random among the oldest keeps several claimers from all reaching for the same one.
CANDIDATES = 100


@dataclass(eq=False, slots=True)
class Ticket:
    owner: str
    pool_id: str
    submitted_at: float
    patient: bool
    """An impatient ticket is called as soon as the pool is empty."""
    call: Callable[[], None]
    candidate: Sandbox | None = None
    called: bool = False


@dataclass
class _Shelf:
    by_revision: dict[str, dict[str, Sandbox]] = field(default_factory=dict)
    reserved: dict[str, Sandbox | None] = field(default_factory=dict)  # the latest copy, if still available
    lines: OrderedDict[str, OrderedDict[Ticket, None]] = field(default_factory=OrderedDict)  # by owner
    impatient: set[Ticket] = field(default_factory=set)

    def add(self, sandbox: Sandbox) -> None:
        if sandbox.uid in self.reserved:
            self.reserved[sandbox.uid] = sandbox
        else:
            self.by_revision.setdefault(sandbox.revision, {})[sandbox.uid] = sandbox

    def remove(self, sandbox: Sandbox) -> None:
        if sandbox.uid in self.reserved:
            self.reserved[sandbox.uid] = None
        group = self.by_revision.get(sandbox.revision, {})
        if group.pop(sandbox.uid, None) and not group:
            del self.by_revision[sandbox.revision]

    def admit(self, ticket: Ticket) -> None:
        """By time of submission, so a claim that lost a race or read its record again keeps its place."""
        line = self.lines.setdefault(ticket.owner, OrderedDict())
        is_first = bool(line) and ticket.submitted_at < next(iter(line)).submitted_at
        later = (
            []
            if is_first
            else list(takewhile(lambda other: other.submitted_at > ticket.submitted_at, reversed(line)))
        )
        line[ticket] = None
        line.move_to_end(ticket, last=not is_first)
        for other in reversed(later):
            line.move_to_end(other)

    def dismiss(self, ticket: Ticket) -> None:
        self.impatient.discard(ticket)
        line = self.lines.get(ticket.owner)
        if line and ticket in line:
            del line[ticket]
            if not line:
                del self.lines[ticket.owner]


class Stock:
    """Pools take turns, owners take turns within a pool, and each owner's claims go in order."""

    def __init__(self, turns: int, current_revision: Callable[[str], str]) -> None:
        self._free_turns = turns
        self._current_revision = current_revision
        self._shelves: dict[str, _Shelf] = {}
        self._servable: OrderedDict[str, None] = OrderedDict()

    def available(self, pool_id: str) -> int:
        shelf = self._shelves.get(pool_id)
        return sum(map(len, shelf.by_revision.values())) if shelf else 0

    def waiting(self, pool_id: str) -> int:
        shelf = self._shelves.get(pool_id)
        return sum(map(len, shelf.lines.values())) if shelf else 0

    def on_change(self, old: Sandbox | None, new: Sandbox | None) -> None:
        if old and old.member_of in self._shelves:
            self._shelves[old.member_of].remove(old)
        if new and new.member_of and new.available(time.time()):
            self._shelf(new.member_of).add(new)
        for pool_id in {sandbox.member_of for sandbox in (old, new) if sandbox and sandbox.member_of}:
            self._serve(pool_id)

    @contextmanager
    def queueing(self, ticket: Ticket) -> Iterator[None]:
        """Once called with a candidate, the ticket holds it and a turn until the block ends."""
        shelf = self._shelf(ticket.pool_id)
        shelf.admit(ticket)
        if not ticket.patient:
            shelf.impatient.add(ticket)
        self._serve(ticket.pool_id)
        try:
            yield
        finally:
            shelf.dismiss(ticket)
            if ticket.candidate:
                self._free_turns += 1
                if unused := shelf.reserved.pop(ticket.candidate.uid):
                    shelf.add(unused)
            self._serve(ticket.pool_id)

    def call_all(self, pool_id: str) -> None:
        """Send everybody away without a candidate, as when the pool is deleted."""
        if shelf := self._shelves.get(pool_id):
            for ticket in [ticket for line in shelf.lines.values() for ticket in line]:
                _call(shelf, ticket)
            self._review(pool_id)

    def _shelf(self, pool_id: str) -> _Shelf:
        return self._shelves.get(pool_id) or self._shelves.setdefault(pool_id, _Shelf())

    def _serve(self, changed_pool_id: str) -> None:
        self._review(changed_pool_id)
        while self._free_turns and self._servable:
            pool_id, _ = self._servable.popitem(last=False)
            shelf = self._shelves[pool_id]
            group = shelf.by_revision.get(self._current_revision(pool_id)) or next(
                iter(shelf.by_revision.values())
            )
            candidate = next(islice(group.values(), random.randrange(min(len(group), CANDIDATES)), None))
            shelf.remove(candidate)
            if candidate.available(time.time()):
                owner, line = next(iter(shelf.lines.items()))
                shelf.lines.move_to_end(owner)
                ticket = next(iter(line))
                ticket.candidate = shelf.reserved[candidate.uid] = candidate
                self._free_turns -= 1
                _call(shelf, ticket)
            self._review(pool_id)

    def _review(self, pool_id: str) -> None:
        shelf = self._shelves.get(pool_id)
        if shelf is None:
            return
        if shelf.by_revision and shelf.lines:
            self._servable[pool_id] = None
            return
        self._servable.pop(pool_id, None)
        # A reserved sandbox may yet come back, so the pool is not empty while there is one.
        if not shelf.by_revision and not shelf.reserved:
            for ticket in list(shelf.impatient):
                _call(shelf, ticket)
            if not shelf.lines:
                del self._shelves[pool_id]


def _call(shelf: _Shelf, ticket: Ticket) -> None:
    shelf.dismiss(ticket)
    ticket.called = True
    ticket.call()


class WaitingRoom:
    """Bounds the claims that wait, by number and by size, in all and for each owner."""

    def __init__(self, max_claims: int, max_bytes: int, owner_share: float) -> None:
        self._max_claims = max_claims
        self._max_bytes = max_bytes
        self._owner_share = owner_share
        self._claims_of: Counter[str] = Counter()
        self._bytes_of: Counter[str] = Counter()
        self._bytes = 0
        self.claims = 0

    @contextmanager
    def seat(self, owner: str, size: int) -> Iterator[None]:
        if self.claims >= self._max_claims or self._bytes >= self._max_bytes:
            raise SandfleetError(Code.OVERLOADED, f"{self.claims} claims are waiting already")
        claims, size_so_far = self._claims_of[owner], self._bytes_of[owner]
        if (
            claims >= self._max_claims * self._owner_share
            or size_so_far >= self._max_bytes * self._owner_share
        ):
            raise SandfleetError(Code.OVERLOADED, f"{claims} claims of {owner} are waiting already")
        self._count(owner, 1, size)
        try:
            yield
        finally:
            self._count(owner, -1, -size)

    def _count(self, owner: str, claims: int, size: int) -> None:
        self.claims += claims
        self._bytes += size
        self._claims_of[owner] += claims
        self._bytes_of[owner] += size
        if not self._claims_of[owner]:
            del self._claims_of[owner], self._bytes_of[owner]

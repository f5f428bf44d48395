"""Matches waiting claims with warm sandboxes. No I/O: stock and freed turns are what wake a claim."""

import random
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice

from sandfleet.messages.replies import State
from sandfleet.resources.sandboxes.sandbox import Sandbox
from sandfleet.runtime.round_robin import RoundRobin

# Picking at random among the oldest keeps several claimers from all reaching for the same one.
CANDIDATES = 100


@dataclass(eq=False, slots=True)
class Ticket:
    """A claim's place in the queue of one pool in one cluster."""

    owner: str
    pool_id: str
    submitted_at: float
    waits_for_refill: bool
    """If False, the ticket is woken as soon as the pool is empty."""
    wake: Callable[[], None]
    speculates: bool = False
    """Failing a warm sandbox, it takes one that is starting."""
    candidate: Sandbox | None = None
    woken: bool = False


@dataclass
class _PoolQueue:
    by_revision: dict[str, dict[str, Sandbox]] = field(default_factory=dict)
    starting: dict[str, Sandbox] = field(default_factory=dict)
    reserved: dict[str, Sandbox | None] = field(default_factory=dict)  # the latest copy, if still on offer
    tickets: RoundRobin[Ticket] = field(default_factory=lambda: RoundRobin(lambda ticket: ticket.owner))
    not_waiting: set[Ticket] = field(default_factory=set)

    @property
    def can_serve(self) -> bool:
        """Only the ticket whose turn it is may speculate, or it would take what those before it wait for."""
        if not self.tickets:
            return False
        return bool(self.by_revision) or (bool(self.starting) and self.tickets.peek().speculates)

    def add(self, sandbox: Sandbox, now: float) -> None:
        if sandbox.uid in self.reserved:
            self.reserved[sandbox.uid] = sandbox
        elif sandbox.available(now):
            self.by_revision.setdefault(sandbox.revision, {})[sandbox.uid] = sandbox
        else:
            self.starting[sandbox.uid] = sandbox

    def pick(self, revision: str) -> Sandbox:
        if not self.by_revision:
            return min(islice(self.starting.values(), CANDIDATES), key=lambda sandbox: sandbox.created_at)
        group = self.by_revision.get(revision) or next(iter(self.by_revision.values()))
        return next(islice(group.values(), random.randrange(min(len(group), CANDIDATES)), None))

    def remove(self, sandbox: Sandbox) -> None:
        if sandbox.uid in self.reserved:
            self.reserved[sandbox.uid] = None
        self.starting.pop(sandbox.uid, None)
        group = self.by_revision.get(sandbox.revision, {})
        if group.pop(sandbox.uid, None) and not group:
            del self.by_revision[sandbox.revision]

    def admit(self, ticket: Ticket) -> None:
        """By time of submission, so a claim that lost a race or read its record again keeps its place."""
        self.tickets.insert(ticket, lambda each: each.submitted_at)

    def dismiss(self, ticket: Ticket) -> None:
        self.not_waiting.discard(ticket)
        self.tickets.discard(ticket)


class Stock:
    """Pools take turns, owners take turns within a pool, and each owner's claims go in order."""

    def __init__(self, turns: int, current_revision: Callable[[str], str], now: Callable[[], float]) -> None:
        self._now = now
        self._free_turns = turns
        self._current_revision = current_revision
        self._queues: dict[str, _PoolQueue] = {}
        self._servable: OrderedDict[str, None] = OrderedDict()

    def available(self, pool_id: str) -> int:
        queue = self._queues.get(pool_id)
        return sum(map(len, queue.by_revision.values())) if queue else 0

    def waiting(self, pool_id: str) -> int:
        queue = self._queues.get(pool_id)
        return len(queue.tickets) if queue else 0

    def on_change(self, old: Sandbox | None, new: Sandbox | None) -> None:
        if old and old.warm_pool_id in self._queues:
            self._queues[old.warm_pool_id].remove(old)
        if new and new.warm_pool_id and _is_on_offer(new, self._now()):
            self._queue(new.warm_pool_id).add(new, self._now())
        for pool_id in {sandbox.warm_pool_id for sandbox in (old, new) if sandbox and sandbox.warm_pool_id}:
            self._serve(pool_id)

    def join(self, ticket: Ticket) -> None:
        """Once woken with a candidate, the ticket holds it and a turn until it leaves."""
        queue = self._queue(ticket.pool_id)
        queue.admit(ticket)
        if not ticket.waits_for_refill:
            queue.not_waiting.add(ticket)
        self._serve(ticket.pool_id)

    def leave(self, ticket: Ticket) -> None:
        if queue := self._queues.get(ticket.pool_id):  # It stays while it has tickets or reservations.
            queue.dismiss(ticket)
            if ticket.candidate:
                self._free_turns += 1
                if unused := queue.reserved.pop(ticket.candidate.uid):
                    queue.add(unused, self._now())
        self._serve(ticket.pool_id)

    def withdraw(self, ticket: Ticket) -> None:
        """Takes the ticket out of its queue, before it leaves."""
        if queue := self._queues.get(ticket.pool_id):
            queue.dismiss(ticket)
            self._review(ticket.pool_id)

    def wake_all(self, pool_id: str) -> None:
        """Send everybody away without a candidate, as when the pool is deleted."""
        if queue := self._queues.get(pool_id):
            for ticket in list(queue.tickets):
                _wake(queue, ticket)
            self._review(pool_id)

    def _queue(self, pool_id: str) -> _PoolQueue:
        return self._queues.get(pool_id) or self._queues.setdefault(pool_id, _PoolQueue())

    def _serve(self, changed_pool_id: str) -> None:
        self._review(changed_pool_id)
        while self._free_turns and self._servable:
            pool_id, _ = self._servable.popitem(last=False)
            queue = self._queues[pool_id]
            candidate = queue.pick(self._current_revision(pool_id))
            queue.remove(candidate)
            if _is_on_offer(candidate, self._now()):
                ticket = queue.tickets.take()
                ticket.candidate = queue.reserved[candidate.uid] = candidate
                self._free_turns -= 1
                _wake(queue, ticket)
            self._review(pool_id)

    def _review(self, pool_id: str) -> None:
        queue = self._queues.get(pool_id)
        if queue is None:
            return
        # A reserved sandbox may yet come back, so the pool is not empty while there is one.
        if not queue.by_revision and not queue.reserved:
            for ticket in sorted(queue.not_waiting, key=lambda ticket: ticket.speculates):
                if not queue.can_serve:
                    _wake(queue, ticket)
            if not queue.tickets and not queue.starting:
                del self._queues[pool_id]
        if queue.can_serve:
            self._servable[pool_id] = None
        else:
            self._servable.pop(pool_id, None)


def _is_on_offer(sandbox: Sandbox, now: float) -> bool:
    """Ready, or starting with no sign of trouble."""
    state = sandbox.state(now)
    return not sandbox.locked and (
        state is State.RUNNING or (state is State.STARTING and not sandbox.message)
    )


def _wake(queue: _PoolQueue, ticket: Ticket) -> None:
    queue.dismiss(ticket)
    ticket.woken = True
    ticket.wake()

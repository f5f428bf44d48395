"""The queue's requests for other shards. Each stays in the queue until its own shard acknowledges it."""

import contextlib
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any

from nats.aio.msg import Msg

from sandfleet.bus import BusError, Delivery, WorkQueue
from sandfleet.claimer.model.record import ClaimKey
from sandfleet.claimer.model.state_machine import LAST_CHANCE_SECONDS
from sandfleet.claimer.sharding.model.places import OneShard, place_of_claim, place_of_queued_release
from sandfleet.claimer.sharding.router import Router
from sandfleet.claimer.sharding.shards import Stage
from sandfleet.claimer.state.nats_clock import NatsClock
from sandfleet.claimer.state.record_store import RecordStore
from sandfleet.kube import KubeError
from sandfleet.messages import subjects
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.requests import ClaimRequest, check_owner

QUEUED = "queued"
# A request whose shard is away comes back after this share of its age.
RETRY_SHARE, FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.25, 0.1, 2


@dataclass(frozen=True)
class QueueRouting:
    router: Router
    queue: WorkQueue
    records: RecordStore
    nats_clock: NatsClock
    start: Callable[[Coroutine[Any, Any, None]], None]
    serve: Callable[[Delivery, SandfleetError | None], None]
    """Serves the request here or, with an error, refuses it."""

    def receive(self, delivery: Delivery, stage: Stage) -> None:
        owner, is_release = delivery.subject.split(".", 3)[3], delivery.subject.startswith(subjects.RELEASE)
        place_of = place_of_queued_release if is_release else place_of_claim
        place = place_of(owner, delivery.body) if stage < Stage.PLACED else None
        if place is None or self.router.is_plainly_ours(place):
            self.serve(delivery, None)
        else:
            self.start(self._pass_on(delivery, place, stage, None if is_release else owner))

    async def _pass_on(self, delivery: Delivery, place: OneShard, stage: Stage, claimant: str | None) -> None:
        message = Msg(None, delivery.subject, delivery.ack_subject, delivery.body, delivery.headers)  # type: ignore[arg-type]
        again = partial(self.receive, delivery, stage)
        try:
            # It waits for no shard, which would take the room of this shard's own claims.
            if not await self.router.pass_on(place, QUEUED, message, stage, again, seconds=0):
                self.serve(delivery, None)
        except (SandfleetError, BusError, KubeError) as error:
            age = self.nats_clock.now() - delivery.stored_at
            if claimant is not None and await self._is_hopeless(claimant, delivery.body, age):
                why = error.message if isinstance(error, SandfleetError) else str(error)
                self.serve(delivery, SandfleetError(Code.UNAVAILABLE, why))
            else:
                delay = min(max(age * RETRY_SHARE, FIRST_RETRY_SECONDS), LONGEST_RETRY_SECONDS)
                await self.queue.give_back(delivery.ack_subject, delay)

    async def _is_hopeless(self, owner: str, body: bytes, age: float) -> bool:
        """A claim that has begun must be finished by its shard, which may have locked a sandbox for it."""
        try:
            check_owner(owner)
            request = ClaimRequest.parse(body)
        except SandfleetError:
            return True
        with contextlib.suppress(BusError):
            if age > request.timeout_seconds + LAST_CHANCE_SECONDS:
                record = (await self.records.load(ClaimKey(owner, request.id))).record
                return not (record and (record.pending or record.sandbox))
        return False

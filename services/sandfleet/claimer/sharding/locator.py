"""Finds the shard that has a sandbox, a claim or a snapshot."""

import contextlib
from dataclasses import dataclass

import orjson

from sandfleet.bus import Bus, BusError
from sandfleet.bus.streams import last_message
from sandfleet.claimer.sharding.model.places import (
    InNamespace,
    OneShard,
    WithClaim,
    WithSandbox,
    WithSnapshot,
)
from sandfleet.claimer.sharding.shards import ASK_SECONDS, Shards, Stage
from sandfleet.claimer.state.sandbox_finder import LOOK_FOR_SECONDS, SandboxFinder
from sandfleet.claimer.state.snapshots import Snapshots
from sandfleet.messages import subjects
from sandfleet.messages.base import Model
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.replies import Reply

WHO_HAS = "who-has"
PUBLISHES = (f"$JS.API.STREAM.MSG.GET.{subjects.ROUTES_STREAM}",)


class WhoHas(Model):
    sandbox: str
    owner: str | None = None
    is_thorough: bool = False
    """List the owner's sandboxes, in case the cache is behind."""


class Location(Reply):
    namespace: str | None = None


@dataclass(frozen=True)
class Locator:
    bus: Bus
    shards: Shards
    finder: SandboxFinder
    snapshots: Snapshots

    async def shard_of(self, place: OneShard, stage: Stage, seconds: float) -> tuple[str, Stage]:
        """With the request's next stage. What is nowhere is this shard's, which says that it is unknown.

        `seconds` is how long to wait for a shard that has no replica.
        """
        shards = self.shards
        match place:
            case InNamespace():
                namespace: str | None = place.namespace
            case WithClaim():
                record = (await self.finder.load_claim(place.claim))[0].record
                namespace = record.namespace if record else None
            case WithSnapshot():
                namespace = await self._namespace_of_snapshot(place)
            case WithSandbox():
                if self.finder.index.by_id.count(place.sandbox):
                    return shards.own, Stage.PLACED
                routed = await self._namespace_in_route(place.sandbox) if stage is Stage.NEW else None
                guess = shards.known_holder(routed) if routed else None
                if guess is not None and guess != shards.own:
                    return guess, Stage.GUESSED
                namespace = await self._namespace_of_sandbox(place)
        return await shards.holder(namespace, seconds) if namespace else shards.own, Stage.PLACED

    async def who_has(self, question: WhoHas) -> Location:
        if question.is_thorough:
            await self.finder.find(question.owner, question.sandbox)
        sandbox = self.finder.index.by_id.first(question.sandbox)
        if question.is_thorough and not sandbox and (doubt := self.finder.doubt_of_absence(question.sandbox)):
            raise doubt
        return Location(namespace=sandbox.home_namespace if sandbox else None)

    async def _namespace_in_route(self, sandbox_id: str) -> str | None:
        """In a member that is the mirror's name, which need not tell its source."""
        with contextlib.suppress(BusError, ValueError):
            subject = f"{subjects.ROUTES}.{subjects.token(sandbox_id)}"
            if route := await last_message(self.bus, subjects.ROUTES_STREAM, subject):
                return str(orjson.loads(route.body).get("namespace", ""))
        return None

    async def _namespace_of_sandbox(self, place: WithSandbox) -> str | None:
        if ended := await self.finder.ending(place.owner, place.sandbox):
            return ended.namespace
        for is_thorough, seconds in ((False, ASK_SECONDS), (True, ASK_SECONDS + LOOK_FOR_SECONDS)):
            body = WhoHas(sandbox=place.sandbox, owner=place.owner, is_thorough=is_thorough).encode()
            if namespace := await self._ask_others(body, seconds):
                return namespace
        return None

    async def _ask_others(self, body: bytes, seconds: float) -> str | None:
        answers = await self.shards.ask_all(WHO_HAS, lambda _: body, Location, seconds, but_own=True)
        return next((each.namespace for each in answers if each.namespace), None)

    async def _namespace_of_snapshot(self, place: WithSnapshot) -> str | None:
        """A claim that has begun keeps its namespace, whatever has become of the snapshot."""
        record = (await self.finder.load_claim(place.claim))[0].record
        if record and (record.sandbox or (record.pending and record.snapshot)):
            return record.namespace
        with contextlib.suppress(SandfleetError):  # The claim then fails with the same error.
            return (await self.snapshots.find(place.claim.owner, place.snapshot, None)).key.namespace
        return None

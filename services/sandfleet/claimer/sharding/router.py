"""Takes each request to the shard that it belongs to."""

from collections.abc import Callable
from dataclasses import dataclass

from nats.aio.msg import Msg

from sandfleet.claimer.sharding.locator import Locator
from sandfleet.claimer.sharding.model.merging import merge_lists, merge_pools, merge_releases
from sandfleet.claimer.sharding.model.places import InNamespace, OneShard
from sandfleet.claimer.sharding.shards import FIND_SECONDS, Shards, Stage
from sandfleet.messages.replies import ListReply, PoolsReply, ReleaseReply, Reply
from sandfleet.messages.requests import ListRequest, PoolsRequest, Request
from sandfleet.runtime.shard_scope import holds

LIST_SECONDS = 5
RELEASE_SECONDS = 120


@dataclass(frozen=True)
class Router:
    """A claimer that has every namespace has no router."""

    shards: Shards
    locator: Locator

    def is_plainly_ours(self, place: OneShard | None) -> bool:
        return place is None or (isinstance(place, InNamespace) and holds(self.shards.own, place.namespace))

    async def pass_on(
        self,
        place: OneShard,
        kind: str,
        message: Msg,
        stage: Stage,
        on_bounce: Callable[[], object],
        seconds: float = FIND_SECONDS,
    ) -> bool:
        """False if it is to be served here. Raises `SandfleetError` if its shard has no replica."""
        if stage >= Stage.PLACED:
            return False
        shard, stage = await self.locator.shard_of(place, stage, seconds)
        if shard == self.shards.own:
            return False
        await self.shards.pass_on(shard, kind, message, stage, on_bounce)
        return True

    async def gather(self, verb: str, request: Request, message: Msg) -> Reply:
        """For a request that concerns every shard. It fails rather than answer for a part."""
        ask, body = self.shards.ask_all, message.data
        if isinstance(request, ListRequest):
            lists = await ask(verb, lambda _: body, ListReply, LIST_SECONDS, like=message)
            return merge_lists(lists, request.limit)
        if isinstance(request, PoolsRequest):
            return merge_pools(await ask(verb, lambda _: body, PoolsReply, LIST_SECONDS, like=message))
        return merge_releases(await ask(verb, lambda _: body, ReleaseReply, RELEASE_SECONDS, like=message))

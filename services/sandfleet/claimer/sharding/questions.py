"""Answers what one shard asks of all."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import structlog
from nats.aio.msg import Msg

from sandfleet.bus import Bus, BusError
from sandfleet.claimer.sharding.shards import Shards
from sandfleet.claimer.state.clusters import ClusterSelection
from sandfleet.kube import HUB, KubeError
from sandfleet.messages.base import Model
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import Reply
from sandfleet.runtime.tasks import Spawn

Q = TypeVar("Q", bound=Model)

log = structlog.get_logger()


@dataclass(frozen=True)
class Questions:
    bus: Bus
    spawn: Spawn
    shards: Shards
    clusters: ClusterSelection

    def answer(self, kind: str, question: type[Q], answer: Callable[[Q], Awaitable[Reply]]) -> None:
        async def reply_to(message: Msg) -> None:
            try:
                if not self.clusters.loaded(HUB):
                    raise SandfleetError(Code.UNAVAILABLE, "one of the shards has not loaded its caches yet")
                await self.clusters.wait_after_start()
                reply = await answer(question.model_validate_json(message.data))
            except SandfleetError as error:
                reply = Reply(error=error.info)
            except Exception as error:  # Unexpected ones too: one question must not stop the claimer.
                if not isinstance(error, KubeError | BusError):
                    log.exception("a shard's question failed unexpectedly", kind=kind)
                reply = Reply(error=SandfleetError(Code.UNAVAILABLE, str(error)).info)
            await self.bus.publish_best_effort(message.reply, reply.encode())

        self.shards.on(kind, lambda message, _: self.spawn(reply_to(message)))

"""The gateways' requests, each of which names a sandbox."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from nats.aio.msg import Msg
from pydantic import ValidationError

from sandfleet.bus import Bus, BusError
from sandfleet.claimer.sharding.model.places import WithSandbox
from sandfleet.claimer.sharding.router import Router
from sandfleet.claimer.sharding.shards import QUEUE_GROUP, Shards, Stage
from sandfleet.kube import KubeError
from sandfleet.messages.base import Model
from sandfleet.messages.errors import SandfleetError
from sandfleet.runtime.tasks import Spawn


class _Need(Model):
    sandbox: str


@dataclass(frozen=True)
class GatewayRequests:
    """Those on one subject. `answer` gets the requests for this shard's sandboxes."""

    bus: Bus
    spawn: Spawn
    shards: Shards
    router: Router | None
    subject: str
    answer: Callable[[Msg], None]

    def __post_init__(self) -> None:
        self.shards.on(self.subject, self._receive)

    async def run(self) -> None:
        async def receive(message: Msg) -> None:
            self._receive(message, Stage.NEW)

        async with self.bus.subscription(self.subject, receive, QUEUE_GROUP):
            await asyncio.Future()

    def _receive(self, message: Msg, stage: Stage) -> None:
        if self.router:
            self.spawn(self._route(self.router, message, stage))
        else:
            self.answer(message)

    async def _route(self, router: Router, message: Msg, stage: Stage) -> None:
        # After an error this claimer answers that it does not see the sandbox, and the gateway asks again.
        with contextlib.suppress(SandfleetError, BusError, KubeError, ValidationError):
            place = WithSandbox(None, _Need.model_validate_json(message.data).sandbox)
            if await router.pass_on(
                place, self.subject, message, stage, partial(self._receive, message, stage)
            ):
                return
        self.answer(message)

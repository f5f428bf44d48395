"""News between claimers. It only saves time: the watcher or a record brings the same later."""

import asyncio
import secrets
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import orjson
from nats.aio.msg import Msg

from sandfleet.bus import Bus
from sandfleet.kube import Json
from sandfleet.messages import subjects
from sandfleet.messages.base import Model
from sandfleet.messages.replies import SandboxInfo
from sandfleet.runtime.signals import Signal


class PeerMessage(Model):
    """Sent as `{kind: [each field, in order]}`. Unknown kinds and surplus fields are ignored."""

    kind: ClassVar[str]


class SandboxWritten(PeerMessage):
    kind = "wrote"
    cluster: str
    obj: Json
    """The whole Sandbox, without managedFields. A copy that lacks its `kind` has been cut down."""


class SandboxDeleted(PeerMessage):
    kind = "deleted"
    sandbox_id: str


class ClaimCancelled(PeerMessage):
    kind = "cancelled"
    owner: str
    claim: str


class ClaimReleased(PeerMessage):
    kind = "claim_released"
    owner: str
    claim: str
    released_at: float
    """By NATS's clock."""


class BatchReleased(PeerMessage):
    kind = "batch_released"
    owner: str
    batch: str


class UnstoredEnding(PeerMessage):
    kind = "unstored_ending"
    sandbox_id: str
    ended: SandboxInfo | None
    """None withdraws an earlier message."""


class UnstoredRelease(PeerMessage):
    kind = "unstored_release"
    owner: str
    target: str
    name: str
    released_at: float


P = TypeVar("P", bound=PeerMessage)


class Peers:
    """Sends messages to the other claimers, and hands theirs to listeners."""

    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._own_subject = f"{subjects.PEERS}.{secrets.token_hex(6)}"
        self._models: dict[str, type[PeerMessage]] = {}
        self._signals: defaultdict[str, Signal[[Any]]] = defaultdict(Signal)

    def on(self, model: type[P], listener: Callable[[P], object]) -> None:
        self._models[model.kind] = model
        self._signals[model.kind].connect(listener)

    async def tell(self, message: PeerMessage) -> None:
        body = orjson.dumps({message.kind: list(vars(message).values())}, default=Model.plain)
        await self._bus.publish_best_effort(self._subject_for(message), body)

    def _subject_for(self, message: PeerMessage) -> str:
        return self._own_subject

    async def tell_all(self, message: PeerMessage) -> None:
        """Tells this claimer's listeners too."""
        self._signals[message.kind].emit(message)
        await self.tell(message)

    async def listen(self) -> None:
        async with self._bus.listening(f"{subjects.PEERS}.>", self.receive):
            await asyncio.Future()

    def receive(self, message: Msg) -> None:
        if not message.subject.startswith(self._own_subject):
            for kind, values in orjson.loads(message.data).items():
                if model := self._models.get(kind):
                    self._signals[kind].emit(
                        model.model_validate(dict(zip(model.model_fields, values, strict=False)))
                    )

"""News between claimers. It only saves time: the watcher or a record brings the same later."""

import asyncio
import secrets
from collections.abc import Callable

import orjson
from nats.aio.msg import Msg

from sandfleet.bus import Bus
from sandfleet.messages import subjects


class Peers:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._own_subject = f"{subjects.PEERS}.{secrets.token_hex(6)}"
        self._listeners: dict[str, Callable[..., object]] = {}

    def on(self, kind: str, listener: Callable[..., object]) -> None:
        self._listeners[kind] = listener

    async def tell(self, kind: str, *details: object) -> None:
        await self._bus.publish_best_effort(self._own_subject, orjson.dumps({kind: details}))

    async def tell_all(self, kind: str, *details: object) -> None:
        """This claimer too."""
        self._listeners[kind](*details)
        await self.tell(kind, *details)

    async def listen(self) -> None:
        async def receive(message: Msg) -> None:
            if message.subject != self._own_subject:
                for kind, details in orjson.loads(message.data).items():
                    if listener := self._listeners.get(kind):
                        listener(*details)

        async with self._bus.subscription(f"{subjects.PEERS}.*", receive):
            await asyncio.Future()

"""One request for the heartbeats of all the watches that a process follows, while all is well with them."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import orjson
from nats.aio.msg import Msg

from sandfleet.bus import Bus, BusError
from sandfleet.bus.ticks import until_tick
from sandfleet.messages import subjects
from sandfleet.messages.internal import Beat, WatchKey

# A request, and its reply, then fit into NATS's default max_payload with the longest of names.
WATCHES_PER_REQUEST = 1000

OnBeat = Callable[[float, Beat], bool]
"""Takes when it was asked for, by the monotonic clock, and the beat. Returns whether all is still well."""


@dataclass(slots=True)
class _Listener:
    key: WatchKey
    on_beat: OnBeat
    ended: asyncio.Future[None]
    is_answered: bool = True

    def end(self) -> None:
        if not self.ended.done():
            self.ended.set_result(None)


class Heartbeats:
    """Each shard of the watcher answers for its own clusters.

    Whatever is amiss, such as an error, or a watcher that is away or does not know this request, the reader
    goes back to asking for its own `WatchReport`. So this only ever confirms, and never explains or starts.
    """

    def __init__(self, bus: Bus, seconds: float) -> None:
        self._bus = bus
        self._seconds = seconds
        self._listeners: dict[asyncio.Future[None], _Listener] = {}
        self._asked: dict[str, tuple[float, list[_Listener]]] = {}
        """This round's requests, by the subject of their replies."""

    def listen(self, key: WatchKey, on_beat: OnBeat) -> asyncio.Future[None]:
        """Calls `on_beat` until the future is done: it returns False, a beat is missed, or you cancel."""
        ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._listeners[ended] = _Listener(key, on_beat, ended)
        ended.add_done_callback(self._listeners.pop)
        return ended

    async def run(self) -> NoReturn:
        inbox, requests = self._bus.new_inbox(), 0
        async with self._bus.subscription(f"{inbox}.*", self._receive):
            while True:
                # Even a round that began late leaves the watcher time to answer.
                await asyncio.sleep(max(until_tick(self._seconds), self._seconds / 2))
                self._asked.clear()
                due = self._begin_round()
                for start in range(0, len(due), WATCHES_PER_REQUEST):
                    requests += 1
                    await self._ask(due[start : start + WATCHES_PER_REQUEST], f"{inbox}.{requests}")

    def _begin_round(self) -> list[_Listener]:
        due = []
        for listener in self._listeners.values():
            if listener.is_answered:
                listener.is_answered = False
                due.append(listener)
            else:
                listener.end()
        return due

    async def _ask(self, listeners: list[_Listener], reply: str) -> None:
        self._asked[reply] = time.monotonic(), listeners
        try:
            await self._bus.publish(
                subjects.HEARTBEATS, orjson.dumps([it.key for it in listeners]), reply=reply
            )
        except BusError:
            for listener in listeners:
                listener.end()

    async def _receive(self, reply: Msg) -> None:
        asked_at, listeners = self._asked.get(reply.subject, (0, []))
        try:
            beats = [(listeners[place], beat and Beat(*beat)) for place, beat in orjson.loads(reply.data)]
        except (ValueError, LookupError, TypeError):  # The reply is empty if no watcher listens.
            beats = [(listener, None) for listener in listeners]
        for listener, beat in beats:
            listener.is_answered = True
            if not listener.ended.done() and not (beat and listener.on_beat(asked_at, beat)):
                listener.end()

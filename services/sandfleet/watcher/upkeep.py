"""What the watches of all clusters share: one answer to a process's heartbeats, and one check of streams."""

from collections.abc import Callable
from typing import NoReturn

import orjson
from nats.aio.msg import Msg

from sandfleet.bus import Bus
from sandfleet.bus.latest_values import stream_survey
from sandfleet.bus.slots import Slots
from sandfleet.bus.stream_reader import replay_slots
from sandfleet.messages import subjects
from sandfleet.messages.internal import Beat, WatchKey

LISTS_AT_ONCE = 8
LIST_SLOT_SECONDS = 2


class Upkeep:
    """One for the process. It works while `run` is awaited."""

    def __init__(self, bus: Bus, is_leading: Callable[[], bool]) -> None:
        self._bus = bus
        self._is_leading = is_leading
        self.streams = stream_survey(bus)
        self.replays = replay_slots()
        self.lists = Slots(LISTS_AT_ONCE, LIST_SLOT_SECONDS)
        self.beats: dict[str, Callable[[WatchKey], Beat | None]] = {}
        """For each cluster that is served here, the function that renews one of its watches."""

    async def run(self) -> NoReturn:
        async with self._bus.subscription(subjects.HEARTBEATS, self._answer):
            await self.streams.run()

    async def _answer(self, request: Msg) -> None:
        if not request.reply or not self._is_leading():
            return
        try:
            keys = enumerate(map(tuple, orjson.loads(request.data)))
            beats = [(place, self.beats[key[0]](key)) for place, key in keys if key[0] in self.beats]
        except (ValueError, LookupError, TypeError):
            return
        if beats:
            await self._bus.publish_best_effort(request.reply, orjson.dumps(beats, default=tuple))

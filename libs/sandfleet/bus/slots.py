"""A limit on how many large reads run at once, so that a hundred clusters do not all arrive together."""

import asyncio
from collections.abc import Callable


class Slots:
    """A holder loses its slot after `seconds` and goes on without, so one that hangs stops no other."""

    def __init__(self, count: int, seconds: float) -> None:
        self._free = asyncio.Semaphore(count)
        self._seconds = seconds

    @property
    def are_taken(self) -> bool:
        return self._free.locked()

    async def take(self) -> Callable[[], None]:
        """Returns the function that gives the slot back, which may be called more than once."""
        await self._free.acquire()
        is_held = True

        def give_back() -> None:
            nonlocal is_held
            if is_held:
                is_held = False
                overdue.cancel()
                self._free.release()

        overdue = asyncio.get_running_loop().call_later(self._seconds, give_back)
        return give_back

"""Retries that stay in the process."""

import asyncio
import contextlib
import time
from collections.abc import Iterator

from sandfleet.kube import Key
from sandfleet.messages.internal import Retry
from sandfleet.runtime.controller.retries import MAX_ERROR_CHARS, RETRIES_SHOWN, Receiver, delay_after


class LocalRetries:
    """For a shard whose replicas are all active. Each has all of its keys, and no other shard knows them."""

    def __init__(self) -> None:
        self._receivers: dict[str, Receiver] = {}
        self._waiting: dict[tuple[str, Key], tuple[Retry, asyncio.TimerHandle]] = {}

    @contextlib.contextmanager
    def delivering(self, controller: str, receiver: Receiver) -> Iterator[None]:
        self._receivers[controller] = receiver
        try:
            yield
        finally:
            for each in [each for each in self._waiting if each[0] == controller]:
                self._forget(*each)

    async def failed(self, controller: str, key: Key, error: str) -> int:
        """Returns the number of attempts so far."""
        attempts = self._forget(controller, key) + 1
        delay, error = delay_after(attempts), error[:MAX_ERROR_CHARS]
        retry = Retry(
            controller=controller or None, key=key, attempts=attempts, error=error, due=time.time() + delay
        )
        timer = asyncio.get_running_loop().call_later(delay, self._receivers[controller].enqueue, key)
        self._waiting[controller, key] = retry, timer
        return attempts

    async def passed(self, controller: str, key: Key) -> None:
        self._forget(controller, key)

    @property
    def failing(self) -> int:
        return len(self._waiting)

    async def backlog(self) -> tuple[int, list[Retry]]:
        return self.failing, [retry for retry, _ in self._waiting.values()][:RETRIES_SHOWN]

    def _forget(self, controller: str, key: Key) -> int:
        """Returns its attempts so far."""
        if (controller, key) not in self._waiting:
            return 0
        retry, timer = self._waiting.pop((controller, key))
        timer.cancel()
        return retry.attempts

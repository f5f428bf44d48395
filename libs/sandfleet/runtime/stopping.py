"""How a service is told to stop, and how it may finish its work first."""

import asyncio
import contextlib
import signal
from collections.abc import Callable, Iterator

HAND_OVER_SIGNAL = signal.SIGUSR2


class Stopping:
    """SIGINT stops a service at once. So do SIGTERM and `HAND_OVER_SIGNAL`, unless it has deferred them."""

    def __init__(self, stop: Callable[[], object]) -> None:
        self._stop = stop
        self._is_deferred = False
        self.asked = asyncio.Event()
        self.handing_over = asyncio.Event()
        """Set if a successor on this machine needs the service's ports now."""

    def handle_signals(self) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, self._stop)
        loop.add_signal_handler(signal.SIGTERM, self._ask)
        loop.add_signal_handler(HAND_OVER_SIGNAL, self._hand_over)

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """Within this, the service waits for `asked` itself. It stops when it leaves."""
        self._is_deferred = True
        yield
        self._stop()

    def _ask(self) -> None:
        self.asked.set()
        if not self._is_deferred:
            self._stop()

    def _hand_over(self) -> None:
        if self._is_deferred:
            self.handing_over.set()
        self._ask()

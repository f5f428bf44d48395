"""The check of whether a cluster's API server is ready."""

import time
from collections.abc import Awaitable, Callable

from sandfleet.kube import Kube


class Probe:
    """Checks one cluster through one client, and remembers how the latest checks went."""

    def __init__(self, kube: Kube, timeout_seconds: float) -> None:
        self.kube = kube
        self.failures = 0
        """In a row."""
        self._timeout_seconds = timeout_seconds
        self._passed_at = time.monotonic()

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._passed_at if self.failures else 0

    async def check(self, then: Callable[[], Awaitable[None]] | None = None) -> None:
        """Raises why the cluster is not ready. `then` is a further step that must pass too."""
        try:
            await self.kube.check_ready(self._timeout_seconds)
            if then:
                await then()
        except Exception:
            self.failures += 1
            raise
        self.failures, self._passed_at = 0, time.monotonic()

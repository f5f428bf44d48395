"""Whether a cluster answers, its version, and what it serves."""

import random
import re
import time

from sandfleet.cluster_synchro.discovery import Discoverer, Discovery
from sandfleet.cluster_synchro.negotiation import Wanted
from sandfleet.cluster_synchro.pipe import Trouble
from sandfleet.kube import Kube, KubeError

PROBE_TIMEOUT_SECONDS = 5


class Health:
    def __init__(self, kube: Kube, probe_seconds: float) -> None:
        self._kube = kube
        self._probe_seconds = probe_seconds
        self._wanted: Wanted | None = None
        self._answered_at = time.monotonic()
        self.discoverer = Discoverer(kube)
        self.discovery: Discovery | None = None
        """The latest, however old."""
        self.version: str | None = None
        self.trouble: Trouble | None = None
        self.failures = 0
        """In a row."""
        self.due_at = 0.0

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._answered_at if self.trouble else 0

    async def probe_if_due(self, wanted: Wanted) -> None:
        if wanted != self._wanted:
            self.discoverer.doubt()
        elif time.time() < self.due_at:
            return
        try:
            await self._kube.check_ready(PROBE_TIMEOUT_SECONDS)
            self.version = (await self._kube.call("GET", "/version"))["gitVersion"]
            self.discovery = await self.discoverer.look(wanted.mentions)
        except KubeError as error:
            failing = ", ".join(re.findall(r"\[-\](\S+) failed", str(error)))
            message = f"its checks fail: {failing}" if failing else str(error)
            message = f"it refuses the credentials: {message}" if error.status == 401 else message
            self._fail(Trouble("Unhealthy" if error.status else "NotReachable", message))
        except (LookupError, TypeError, AttributeError):
            self._fail(Trouble("Unhealthy", "it does not answer as a Kubernetes API server does"))
        else:
            self.trouble, self.failures, self._answered_at = None, 0, time.monotonic()
        self._wanted = wanted
        self.due_at = time.time() + self._probe_seconds * random.uniform(1, 1.5)

    def _fail(self, trouble: Trouble) -> None:
        self.trouble, self.failures = trouble, self.failures + 1

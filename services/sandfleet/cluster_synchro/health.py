"""Whether a cluster answers, its version, and what it serves."""

import random
import re
import time

from sandfleet.cluster_synchro.discovery import Discoverer, Discovery
from sandfleet.cluster_synchro.negotiation import Wanted
from sandfleet.cluster_synchro.resource_sync import Fault
from sandfleet.kube import Kube, KubeError
from sandfleet.runtime.clusters.probe import Probe

PROBE_TIMEOUT_SECONDS = 5


class Health:
    """The runtime's probe, with a reading of the version and of discovery as its further step."""

    def __init__(self, kube: Kube, probe_seconds: float) -> None:
        self.probe = Probe(kube, PROBE_TIMEOUT_SECONDS)
        self._probe_seconds = probe_seconds
        self._wanted: Wanted | None = None
        self.discoverer = Discoverer(kube)
        self.discovery: Discovery | None = None
        """The latest, however old."""
        self.version: str | None = None
        self.fault: Fault | None = None
        self.due_at = 0.0

    async def probe_if_due(self, wanted: Wanted) -> None:
        if wanted != self._wanted:
            self.discoverer.invalidate()
        elif time.time() < self.due_at:
            return
        try:
            await self.probe.check(lambda: self._discover(wanted))
        except KubeError as error:
            failing = ", ".join(re.findall(r"\[-\](\S+) failed", str(error)))
            message = f"its checks fail: {failing}" if failing else str(error)
            message = f"it refuses the credentials: {message}" if error.status == 401 else message
            self.fault = Fault("Unhealthy" if error.status else "NotReachable", message)
        except (LookupError, TypeError, AttributeError):
            self.fault = Fault("Unhealthy", "it does not answer as a Kubernetes API server does")
        else:
            self.fault = None
        self._wanted = wanted
        self.due_at = time.time() + self._probe_seconds * random.uniform(1, 1.5)

    async def _discover(self, wanted: Wanted) -> None:
        self.version = (await self.probe.kube.call("GET", "/version"))["gitVersion"]
        self.discovery = await self.discoverer.look(wanted.mentions)

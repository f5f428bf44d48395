"""Samples of what the sandbox uses, from init on."""

import asyncio
import math
import shutil
import time
from collections import deque
from datetime import UTC, datetime

from aiohttp import web

from sandfleet.agent.http.bodies import json_response
from sandfleet.agent.http.errors import invalid
from sandfleet.agent.system.footprint import read_footprint
from sandfleet.agent.system.usage import read_usage
from sandfleet.agent.system.users import User
from sandfleet.envd.messages import Metric, PeakUse

SAMPLE_SECONDS = 5
KEPT_SAMPLES = 720
SHORTEST_SPAN_SECONDS = 0.25


class PeakMeter:
    """The most that the sandbox has used since the first sample."""

    def __init__(self) -> None:
        self._peak = PeakUse(memoryBytes=0, cpus=0, cpuSeconds=0)
        self._first_cpu_seconds = 0.0
        self._last: tuple[float, float] | None = None

    def sample(self) -> PeakUse:
        now, (memory, spent), peak = time.monotonic(), read_footprint(), self._peak
        if self._last is None:
            self._first_cpu_seconds, self._last = spent, (now, spent)
        # CPU time comes in ticks, so a shorter span would overstate it.
        cpus = (spent - self._last[1]) / max(now - self._last[0], SHORTEST_SPAN_SECONDS)
        if now - self._last[0] >= SHORTEST_SPAN_SECONDS:
            self._last = now, spent
        peak["memoryBytes"], peak["cpus"] = (
            max(peak["memoryBytes"], memory),
            max(peak["cpus"], round(cpus, 3)),
        )
        peak["cpuSeconds"] = max(peak["cpuSeconds"], round(spent - self._first_cpu_seconds, 3))
        return peak


class Metrics:
    def __init__(self, user: User) -> None:
        self._user = user
        self._peak = PeakMeter()
        self._samples: deque[Metric] = deque(maxlen=KEPT_SAMPLES)
        self._measured_at, self._cpu_seconds = time.monotonic(), read_usage().cpu_seconds

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/metrics", self._answer), web.get("/peak", self._answer_peak)]

    async def run(self, initialised: asyncio.Event) -> None:
        await initialised.wait()  # A pool's warm sandboxes should not wake up.
        while True:
            self._sample()
            self._peak.sample()
            await asyncio.sleep(SAMPLE_SECONDS)

    async def _answer(self, request: web.Request) -> web.Response:
        try:
            start, end = float(request.query.get("start", 0)), float(request.query.get("end", math.inf))
        except ValueError:
            raise invalid("start and end must be Unix seconds") from None
        self._sample()
        return json_response([sample for sample in self._samples if start <= sample["timestampUnix"] <= end])

    async def _answer_peak(self, _: web.Request) -> web.Response:
        return json_response(self._peak.sample())

    def _sample(self) -> None:
        second = int(time.time())
        if self._samples and self._samples[-1]["timestampUnix"] == second:
            return
        now, usage = time.monotonic(), read_usage()
        busy = (usage.cpu_seconds - self._cpu_seconds) / (now - self._measured_at) / usage.cpus
        self._measured_at, self._cpu_seconds = now, usage.cpu_seconds
        try:
            disk = shutil.disk_usage(self._user.home)
        except OSError:
            disk = shutil.disk_usage("/")
        self._samples.append(
            {
                "timestamp": datetime.fromtimestamp(second, UTC).strftime("%Y-%m-%dT%H:%M:%SZ"),
                "timestampUnix": second,
                "cpuCount": math.ceil(usage.cpus),
                "cpuUsedPct": round(100 * min(max(busy, 0.0), 1.0), 2),
                "memUsed": usage.memory_used,
                "memTotal": usage.memory_total,
                "memCache": usage.memory_cache,
                "diskUsed": disk.used,
                "diskTotal": disk.total,
            }
        )

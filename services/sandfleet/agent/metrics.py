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
from sandfleet.agent.system.usage import read_usage
from sandfleet.agent.system.users import User
from sandfleet.envd.messages import Metric

SAMPLE_SECONDS = 5
KEPT_SAMPLES = 720


class Metrics:
    def __init__(self, user: User) -> None:
        self._user = user
        self._samples: deque[Metric] = deque(maxlen=KEPT_SAMPLES)
        self._measured_at, self._cpu_seconds = time.monotonic(), read_usage().cpu_seconds

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/metrics", self._answer)]

    async def run(self, initialised: asyncio.Event) -> None:
        await initialised.wait()  # A pool's warm sandboxes should not wake up.
        while True:
            self._sample()
            await asyncio.sleep(SAMPLE_SECONDS)

    async def _answer(self, request: web.Request) -> web.Response:
        try:
            start, end = float(request.query.get("start", 0)), float(request.query.get("end", math.inf))
        except ValueError:
            raise invalid("start and end must be Unix seconds") from None
        self._sample()
        return json_response([sample for sample in self._samples if start <= sample["timestampUnix"] <= end])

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

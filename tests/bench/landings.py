"""When the last write of each claim landed, which is that of its Pod's labels."""

import asyncio
import contextlib
import time
from collections import defaultdict

from sandfleet.kube.resource import PODS
from sandfleet.resources.names import CLAIMED_LABEL, SANDBOX_ID_LABEL

CLAIMED = f"{CLAIMED_LABEL}=true"
WATCH_SECONDS = 300
LANDING_SECONDS = 600


class Landings:
    def __init__(self):
        self._times = defaultdict(asyncio.get_running_loop().create_future)

    async def of(self, sandbox_id):
        """By `time.perf_counter`. Waits until it has landed."""
        try:
            return await asyncio.wait_for(self._times[sandbox_id], LANDING_SECONDS)
        finally:
            del self._times[sandbox_id]

    async def follow(self, kube, version):
        while True:
            async for events in kube.watch(PODS, version, seconds=WATCH_SECONDS, labels=CLAIMED):
                for event in events:
                    meta = event["object"]["metadata"]
                    version = meta["resourceVersion"]
                    if event["type"] == "ADDED":
                        landed = self._times[meta["labels"][SANDBOX_ID_LABEL]]
                        if not landed.done():
                            landed.set_result(time.perf_counter())


@contextlib.asynccontextmanager
async def watching_landings(*kubes):
    """For the claims that are made within the block, in these clusters."""
    landings = Landings()
    async with asyncio.TaskGroup() as tasks:
        watches = []
        for kube in kubes:
            listed = await kube.call("GET", PODS.path(), query={"limit": "1"})
            watches.append(tasks.create_task(landings.follow(kube, listed["metadata"]["resourceVersion"])))
        yield landings
        for watch in watches:
            watch.cancel()

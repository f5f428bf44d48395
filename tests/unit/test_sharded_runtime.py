"""How one term of a service without a leader hands over to the next. Nothing here is connected."""

import asyncio
import ssl

from sandfleet.bus import Bus
from sandfleet.kube import Kube
from sandfleet.kube.credentials import Credentials
from sandfleet.messages.shards import Limit
from sandfleet.resources.sharding.slices import BUCKET_LABEL, WHOLE, sealed
from sandfleet.runtime import sharded_runtime
from sandfleet.runtime.clusters.connections import Clusters
from sandfleet.runtime.service import Service
from sandfleet.runtime.settings import ShardSettings
from sandfleet.runtime.stopping import Stopping

PART = sealed("part", [Limit(selector=f"{BUCKET_LABEL} in (1)")])


async def test_a_term_takes_requests_at_once_unless_an_older_one_can_serve_until_it_is_ready(monkeypatch):
    for name in ("CHECK_SECONDS", "OVERLAP_SECONDS", "DRAIN_SECONDS"):
        monkeypatch.setattr(sharded_runtime, name, 0)
    terms = asyncio.Queue()

    async def run(runtime):
        terms.put_nowait((runtime, runtime.readiness.gate("its records")))
        await asyncio.Future()

    service = Service(name="toy", summary="", settings=ShardSettings, run=run)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    hub = Kube(Credentials(server="https://hub.invalid", tls=tls, authorization=None), None, "toy")
    async with asyncio.timeout(30), asyncio.TaskGroup() as tasks:
        bus, clusters = Bus("nats://nats.invalid"), Clusters(hub, "toy", tasks)
        stopping = Stopping(lambda: None)
        replica = sharded_runtime.ShardedRuntime(service, ShardSettings(), bus, clusters, tasks, stopping)

        move = tasks.create_task(replica._move_to(WHOLE))
        old, gate = await terms.get()
        assert old.in_service.is_set()
        gate.open()
        await move

        move = tasks.create_task(replica._move_to(PART))
        new, gate = await terms.get()
        for _ in range(20):  # Each lets the move look again.
            await asyncio.sleep(0)
        assert (new.in_service.is_set(), old.retiring.is_set()) == (False, False)
        gate.open()
        await move
        assert (new.in_service.is_set(), old.retiring.is_set()) == (True, True)
        replica._term.task.cancel()
    await hub.close()

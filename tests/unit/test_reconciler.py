"""A controller's loop, with keys and freshness that the test sets."""

import asyncio
import time

from sandfleet.kube import HUB, Key
from sandfleet.runtime.controller import reconciler
from sandfleet.runtime.controller.local_retries import LocalRetries
from tests.support.waiting import eventually


async def test_g7_a_cluster_is_not_settled_while_it_is_stale_or_a_key_waits_for_it_to_be_fresh(monkeypatch):
    monkeypatch.setattr(reconciler, "until_tick", lambda seconds: 3600 if seconds > 1 else 0)
    key, fresh, reconciled, passed_over = Key(HUB, "default", "web"), {HUB}, [], []

    async def note(key):
        (reconciled if fresh else passed_over).append(key)

    loop = reconciler.Reconciler(
        "test",
        note,
        keys=lambda: [key],
        workers=1,
        clusters=lambda: [HUB],
        can_write=fresh.__contains__,
        owns=lambda _: True,
        retries=LocalRetries(),
        takes_retry=None,
        while_stale=note,
        now=time.time,
    )
    running = asyncio.create_task(loop.run())
    try:
        await eventually(lambda: loop.settled(HUB))
        fresh.clear()
        assert not loop.settled(HUB)
        loop.enqueue(key)
        await eventually(lambda: passed_over)
        fresh.add(HUB)
        assert not loop.settled(HUB)

        loop.review()

        await eventually(lambda: loop.settled(HUB))
        assert reconciled == [key, key]
    finally:
        running.cancel()
        await asyncio.gather(running, return_exceptions=True)

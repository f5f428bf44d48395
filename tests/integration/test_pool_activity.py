"""The verbs `pool-activity` and `waiting`, and the administrator's forms of them."""

import pytest

from sandfleet.client import SandfleetError
from tests.support.waiting import eventually_equal


@pytest.mark.system
async def test_every_claimer_knows_all_who_wait_and_an_owner_sees_only_what_it_may(world):
    client, closed = world.client, await world.new_namespace()
    await world.start("claimer-2")
    await world.apply_owner()
    await world.apply_pool(0, "hidden", closed)
    await world.apply_pool(0, "theirs", owner="other")
    await world.full_pool(0)
    for number in range(8):
        await world.submit(world.claim_body(f"job-{number}", batch="jobs"))

    async def waiting():
        return {(g.pool, g.step, g.count, len(g.claims)) for _ in range(8) for g in await client.waiting()}

    async def demand():
        return [
            (p.name, sum(filter(None, p.history.cold)), p.history.waiting[-1])
            for p in await client.pool_activity()
        ]

    await eventually_equal(waiting, {("pool", "waiting_for_stock", 8, 5)})
    await eventually_equal(demand, [("pool", 8, 8)])
    assert (await world.ask("waiting", {}, "other"))["waiting"] == []
    assert [group.owner for group in await client.admin.waiting(world.namespace)] == [world.owner]
    for everybodys in (await client.admin.pools(), await client.admin.pool_activity()):
        assert {"pool", "theirs", "hidden"} <= {pool.name for pool in everybodys}
    with pytest.raises(SandfleetError, match="forbidden"):
        await client.pool_activity(closed)
    with pytest.raises(SandfleetError, match="sinceSeconds"):
        await client.pool_activity(since_seconds=3601)

    await client.release(batch="jobs")
    await eventually_equal(waiting, set())

"""`maxSandboxes` while a claimer is frozen between noting a lock and writing it."""

import time

from sandfleet.bus.streams import stream_info
from sandfleet.claimer.model.record import Intent, Record
from sandfleet.claimer.state.quota import QuotaEntry, QuotaLedger
from tests.support.world import code


async def test_a_lock_that_is_long_overdue_counts_until_its_claim_gives_it_up(world):
    await world.full_pool(1)
    await world.full_pool(1, "other")
    await world.apply_owner(maxSandboxes=1)
    [wanted] = [member["metadata"] for member in await world.warm_sandboxes("other")]
    place, write = ("hub", world.namespace, wanted["name"]), {"uid": wanted["uid"]}
    write["version"] = int(wanted["resourceVersion"])
    # As that claimer leaves NATS.
    intent = Intent(
        cluster="hub", namespace=place[1], name=place[2], lock="lock", lock_type="update", **write
    )
    record = Record(digest="digest", deadline=time.time() + 3600, intent=intent)
    ledger = QuotaLedger(
        admissions=[QuotaEntry(claim="frozen", sandbox=place, until=time.time() - 600, **write)]
    )
    prefix = (await stream_info(world.bus, "SANDFLEET_RECORDS")).subjects[0].removesuffix(">")
    await world.bus.publish_acked(f"{prefix}claim.{world.owner}.frozen", record.encode())
    await world.bus.publish_acked(f"{prefix}quota.{world.owner}", ledger.encode())

    assert code(await world.claim("second")) == "quota_exceeded"

    assert (await world.client.release(claim="frozen")).cancelled == ["frozen"]
    assert (await world.claim("third"))["status"] == "claimed"

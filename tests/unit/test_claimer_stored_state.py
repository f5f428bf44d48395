"""What claimers share besides records: the quota ledger, and the releases that NATS could not store."""

import contextlib
import json
import random
from types import SimpleNamespace

import pytest

from sandfleet.claimer.model.record import KEPT_SECONDS, ClaimKey
from sandfleet.claimer.state import unstored
from sandfleet.claimer.state.peers import Peers, UnstoredRelease
from sandfleet.claimer.state.quota import Quota
from sandfleet.kube import HUB, Key, Rejected
from tests.support.claimers import Claimer, MemoryRecords, Servers, VirtualTimeLoop, merged, nothing, now
from tests.support.objects import NOW


def test_fields_of_a_newer_release_survive_a_rewrite_of_the_ledger():
    servers, subject = Servers(random.Random(0), sandboxes=1, fault_rate=0), "records.quota.alice"
    place = [HUB, "default", "s0"]
    entry = {"claim": "other", "sandbox": place, "uid": "uid-s0", "version": 1, "until": NOW + 60, "cpu": 2}
    ledger = {"admissions": [entry], "shard": 3}

    async def rewrite():
        servers.compare_and_set(subject, json.dumps(ledger), 0)
        quota = Quota(MemoryRecords(servers), Claimer(servers).index, now)
        await quota.withdraw(ClaimKey("alice", "job"), 5, Key(*place))

    with contextlib.closing(VirtualTimeLoop()) as loop:
        loop.run_until_complete(rewrite())
    body, sequence, _ = servers.records[subject]
    assert (json.loads(body), sequence) == (ledger, 2)


class SmallConfigMap:
    """Holds four keys, and returns them by name as the API server does."""

    def __init__(self, data=()):
        self.data = dict(data)

    async def get(self, *_):
        return {"data": dict(sorted(self.data.items()))}

    async def patch(self, _, __, ___, patch):
        if len(data := merged(self.data, patch["data"])) > 4:
            raise Rejected("too long")
        self.data = data


@pytest.fixture(autouse=True)
def two_for_each_owner(monkeypatch):
    monkeypatch.setattr(unstored, "MAX_RELEASES_PER_OWNER", 2)


def releases_in(config_map):
    peers = Peers(SimpleNamespace(publish_best_effort=nothing))
    releases = unstored.UnstoredReleases(config_map, "system", peers, SimpleNamespace(now=lambda: NOW))
    peers.on(UnstoredRelease, releases.remember)
    return releases


async def test_one_owners_releases_leave_room_for_anothers():
    releases = releases_in(config_map := SmallConfigMap())
    for name in "abcde":
        await releases.add("alice", "claim", name)
    await releases.add("bob", "claim", "job")
    assert set(config_map.data) == {"alice.claim.d", "alice.claim.e", "bob.claim.job"}


async def test_expired_releases_make_room_without_a_restart():
    config_map = SmallConfigMap({f"{owner}.claim.job": str(NOW - KEPT_SECONDS - 1) for owner in "abcd"})
    await releases_in(config_map).add("bob", "claim", "job")
    assert set(config_map.data) == {"bob.claim.job"}


async def test_a_new_claimer_keeps_an_owners_latest_releases():
    ages = {"a": 1, "b": 2, "c": 3}
    releases = releases_in(SmallConfigMap({f"alice.claim.{n}": str(NOW - age) for n, age in ages.items()}))
    await releases.load()
    assert [name for name in ages if releases.covers("alice", "claim", name, NOW - 10)] == ["a", "b"]

"""The decisions behind announced demand, and the claimers' counts."""

import random
from types import SimpleNamespace

import pytest

from sandfleet.claimer.state import demand
from sandfleet.claimer.state.demand import DemandMeter
from sandfleet.kube import HUB, Key, clock
from sandfleet.messages.base import format_time, moment
from sandfleet.pool_autoscaler.announcements.limits import Limits
from sandfleet.pool_autoscaler.announcements.shares import Place, share_out
from sandfleet.pool_autoscaler.announcements.warming import SETTLE_SECONDS, TROUBLE_SECONDS, Warming
from sandfleet.pool_scaler.plan import PoolSandboxes, floor_of
from sandfleet.resources.sandboxes.announcement import Announcement
from sandfleet.resources.sandboxes.floors import FLOORS_ANNOTATION, Floors
from sandfleet.resources.sandboxes.pool import Pool

NOW = 1_800_000_000


def floors(keep, fill=(), until=NOW):
    return Floors(keep=keep, fill=list(fill), until=moment(until))


@pytest.mark.parametrize(
    ("places", "before", "expected"),
    [
        ([Place("hub"), Place("a"), Place("b")], {}, ([4, 3, 3], True)),
        ([Place("hub", 0), Place("a", 4), Place("b", 1)], {}, ([0, 8, 2], True)),
        ([Place("hub", available=6), Place("a")], {}, ([8, 2], True)),
        ([Place("hub"), Place("a", available=5, avoided="cordoned")], {"hub": 5, "a": 5}, ([10], True)),
        ([Place("hub", 0), Place("a", 9, 1, 1, blocked="full")], {"a": 10}, ([8, 2], True)),
        ([Place("hub", available=2, blocked="full"), Place("a", blocked="full")], {}, ([6, 4], False)),
        ([Place("hub", avoided="leaving")], {"hub": 10}, ([], False)),
        # A cluster that is back has its sandboxes ready, so their replacements go.
        ([Place("hub", available=5, starting=5), Place("a", available=5)], {"hub": 10}, ([5, 5], True)),
    ],
)
def test_ten_sandboxes_are_shared_among_the_clusters_that_can_have_them(places, before, expected):
    shares, is_placed = share_out(10, places, before, is_claimed=False)
    assert (list(shares.values()), is_placed) == expected


@pytest.mark.parametrize("seed", range(20))
def test_the_shares_come_to_rest_with_as_many_warm_as_the_clusters_have_room_for(seed):
    rng = random.Random(seed)
    room = {name: rng.choice([0, rng.randrange(50), 1000]) for name in ("hub", "a", "b")}
    own = {name: rng.randrange(3) for name in room}
    need, warming, before, members, seen = rng.randrange(1, 150), Warming(), None, dict(own), []
    for second in range(200):
        ready = {name: min(count, room[name]) for name, count in members.items()}
        stuck = {name: members[name] - ready[name] for name in room}
        places = [Place(n, own[n], ready[n], 0, stuck[n], blocked="full" if stuck[n] else None) for n in room]
        decided = warming.decide(need, places, before, NOW + second)
        before = floors(decided.keep, decided.fill)
        for name in room:
            share = decided.keep.get(name, 0)
            members[name] = max(own[name], share if name in decided.fill else min(share, members[name]))
        assert sum(decided.keep.values()) == need
        seen.append(decided)
    assert {min(each.available, need) for each in seen[40:]} == {min(need, sum(room.values()))}
    assert {each.is_placed for each in seen[40:]} == {need <= sum(room.values())}


def test_a_burst_is_not_refilled_whichever_of_its_counts_lags_but_a_loss_is():
    warming, before = Warming(), floors({"hub": 50, "a": 50})

    def decide(need, in_hub, at):
        return warming.decide(need, [Place("hub", 0, in_hub), Place("a", 0, 50)], before, NOW + at)[:2]

    assert decide(100, 30, 0) == ({"hub": 50, "a": 50}, [])
    warming.note_claims(20, NOW + 1)
    assert decide(80, 50, 1) == ({"hub": 50, "a": 50}, [])
    assert decide(80, 30, 2) == ({"hub": 30, "a": 50}, [])
    before = floors({"hub": 30, "a": 50})
    assert decide(80, 25, 10) == ({"hub": 30, "a": 50}, [])
    assert decide(80, 25, 10 + SETTLE_SECONDS) == ({"hub": 30, "a": 50}, ["hub"])


def test_an_unreachable_cluster_keeps_its_share_only_for_a_moment():
    warming, before = Warming(), floors({"hub": 5, "a": 5})
    places = [Place("hub", 0, 5), Place("a", 0, 5, unreachable="silent")]
    assert warming.decide(10, places, before, NOW)[:2] == ({"hub": 5, "a": 5}, [])
    moved = warming.decide(10, places, before, NOW + TROUBLE_SECONDS)
    assert (moved.keep, moved.fill, moved.clusters[1].problem) == ({"hub": 10}, ["hub"], "silent")


@pytest.mark.parametrize(
    ("fill", "revision", "seconds", "floor"),
    [(["hub"], "new", 60, 10), ([], "new", 60, 3), ([], "old", 60, 10), (["hub"], "new", -1, 0)],
)
def test_a_floor_that_was_reached_follows_the_stock_down_except_in_an_update(fill, revision, seconds, floor):
    text = floors({"hub": 10}, fill, clock.now() + seconds).encode().decode()
    meta = {"name": "p", "uid": "u", "resourceVersion": "1", "annotations": {FLOORS_ANNOTATION: text}}
    stock = PoolSandboxes([SimpleNamespace(revision=revision)] * 3, [], [], None)
    assert floor_of(Pool.read(HUB, {"metadata": meta}), stock, "new") == floor


def announced(name, count, accepted=True, used=0, **spec):
    meta = {"name": name, "uid": name, "resourceVersion": "1", "creationTimestamp": format_time(NOW)}
    status = {"used": used, "acceptedAt": format_time(NOW) if accepted else None}
    spec = {"pool": "plain", "owner": "ann", "count": count} | spec
    return Announcement.read(HUB, {"metadata": meta, "spec": spec, "status": status})


@pytest.mark.parametrize(
    ("earlier", "spec", "granted", "limit"),
    [
        ({}, {}, 60, None),
        ({"count": 960}, {}, 40, "--max-announced for one owner, which is 1000"),
        ({"count": 960, "used": 20}, {}, 60, None),
        ({"count": 960, "owner": "bob"}, {}, 60, None),
        ({"count": 960, "inSeconds": 7200}, {}, 60, None),
        (
            {},
            {"maxSandboxes": 70},
            20,
            "maxSandboxes of ann, which is 70, of which other announcements have 50",
        ),
        ({"pool": "scaled", "owner": "bob"}, {"pool": "scaled"}, 30, "maxReplicas"),
        ({"pool": "built-1"}, {"pool": "built-2"}, 50, "maxWarmSandboxes of ann"),
    ],
)
def test_announcements_that_overlap_share_each_limit(earlier, spec, granted, limit):
    limits = Limits(
        600,
        1000,
        max_replicas=lambda pool: 80 if pool.name == "scaled" else None,
        owner_of_pool=lambda pool: "ann" if pool.name.startswith("built") else None,
        warm_budget=lambda _: 100,
    )
    live = [announced("z", **{"count": 50} | earlier), announced("a", 60, accepted=False, **spec)]
    grant = limits.grant(live[1], 60, live)
    assert grant.count == granted
    assert limit in grant.limit if limit else grant.limit is None
    assert limits.grant(live[0], live[0].spec.count, live).limit is None


def test_only_pools_with_claims_are_reported_and_their_series_are_bounded():
    now = SimpleNamespace(seconds=0)
    meter, place = DemandMeter(None, lambda: now.seconds), Key(HUB, "ns", "p")

    def reported():
        return [(each.claims, each.warm, each.waiting) for each in meter.take()]

    def gauge():
        return [sample.value for sample in list(meter.collect())[1].samples]

    meter.count(place, warm=True)
    meter.count(place, warm=False)
    with meter.waiting(place):
        assert (reported(), gauge()) == ([(2, 1, 1)], [2])
        now.seconds = demand.RECENT_SECONDS
        assert (reported(), gauge()) == ([(0, 0, 1)], [1])
    assert (reported(), reported(), gauge()) == ([(0, 0, 0)], [], [0])
    for number in range(demand.MAX_SERIES + 5):
        meter.count(place._replace(name=f"p{number}"), warm=True)
    assert (len(reported()), len(gauge())) == (demand.MAX_SERIES + 5, demand.MAX_SERIES)
    now.seconds += demand.SERIES_KEPT_SECONDS
    assert gauge() == []

"""The pool autoscaler's decisions, on a simulated clock."""

import math
import random
import statistics
from datetime import datetime

import pytest

from sandfleet.kube import HUB, Key
from sandfleet.pool_autoscaler.model import capacity
from sandfleet.pool_autoscaler.model.budget import Ask, Budget, Use
from sandfleet.pool_autoscaler.model.cron import Timetable
from sandfleet.pool_autoscaler.model.decision import Reason
from sandfleet.pool_autoscaler.model.demand import Demand
from sandfleet.pool_autoscaler.model.shares import fair_shares
from sandfleet.pool_autoscaler.model.sizing import Sizing, Stock
from sandfleet.resources.schemas.autoscaler_models import (
    CapacityPolicy,
    CronPolicy,
    DemandPolicy,
    PoolAutoscalerSpec,
)
from tests.support import traces


def at(text):
    return datetime.fromisoformat(text).timestamp()


def cron(schedule, size=1, name="one", zone=None):
    return CronPolicy(name=name, schedule=schedule, target_replicas=size, time_zone=zone)


def sizing_for(size=0, now=0, stepped_at=None, **fields):
    fields = {"scaleTargetRef": {"kind": "SandboxSet", "name": "pool"}, "maxReplicas": 100, **fields}
    sizing = Sizing("UTC", stepped_at=stepped_at)
    sizing.follow(PoolAutoscalerSpec.model_validate(fields), {HUB: size}, now)
    return sizing


def sizes_until_idle(demand, size, now):
    """Each change of size and its time, as the timers alone bring them."""
    changes = []
    for _ in range(100):
        if (decided := demand.decide(size, now).size) != size:
            changes.append((size := decided, now))
        if (again_at := demand.next_change_at(now)) is None:
            return changes
        assert again_at > now
        now = again_at
    raise AssertionError("it never comes to rest")


def test_the_first_claim_wakes_a_pool_which_then_goes_back_to_zero_and_needs_no_timer():
    demand = Demand(DemandPolicy())
    assert sizes_until_idle(demand, 0, 0) == []
    demand.note_claims(1, 0, 10)
    assert sizes_until_idle(demand, 0, 10) == [(1, 10), (0, 310)]


def test_a_batch_is_started_by_the_pool_only_if_its_claims_wait_for_a_refill():
    creating, waiting = Demand(DemandPolicy()), Demand(DemandPolicy())
    for demand in (creating, waiting):
        demand.note_claims(1, 0, 0)
        demand.note_claims(199, 0, 0.25)
    waiting.note_waiting("a", 120, 0.25)
    waiting.note_waiting("b", 80, 0.25)

    assert sizes_until_idle(creating, 0, 0.25) == [(1, 0.25), (0, 300.25)]
    # Its claimers are never heard from again.
    assert sizes_until_idle(waiting, 0, 0.25) == [(200, 0.25), (1, 3.25), (0, 300.25)]


def test_a_pool_does_not_grow_again_while_no_claim_comes():
    demand, size, sizes = Demand(DemandPolicy(), 1), 0, []
    for tenth in range(200):
        if tenth <= 100 and tenth % 10 == 0:
            demand.note_claims(4, 4, tenth / 10)
        sizes.append(size := demand.decide(size, tenth / 10).size)
    assert sizes[100:] == sorted(sizes[100:], reverse=True)
    assert sizes[100] > 4 > sizes[130]


def test_batches_that_repeat_are_served_warm_from_the_third():
    trace = traces.Trace([30.0 * batch + 1 for batch in range(8) for _ in range(50)], 240)
    outcome = traces.serve_scaled(trace, Demand(DemandPolicy(), 3), 3)
    assert outcome.warm_share == pytest.approx(6 / 8, abs=0.03)


@pytest.mark.parametrize(("rate", "start", "percent"), [(0.3, 5, 95), (2, 10, 95), (10, 1, 80), (10, 1, 99)])
def test_steady_claims_get_about_the_share_that_is_asked_for(rate, start, percent):
    rng, demand = random.Random(1), Demand(DemandPolicy(target_warm_percent=percent), start + 0.1)
    outcome = traces.serve_scaled(traces.steady(rng, rate, 400 * start), demand, start)
    assert 0.25 < (1 - outcome.warm_share) / (1 - percent / 100) <= 1


@pytest.mark.parametrize("start", [2, 5])
def test_bursts_that_go_on_coming_get_the_share_that_is_asked_for_in_the_end(start):
    trace, demand = traces.joined(map(traces.mixed, range(200, 206))), Demand(DemandPolicy(), start + 0.1)
    assert 0.94 <= traces.serve_scaled(trace, demand, start).warm_share <= 0.97


def test_with_a_start_of_a_second_changing_demand_takes_half_the_idle_time_of_a_fixed_pool():
    shares, ratios = [], []
    for trace in map(traces.mixed, range(200, 206)):
        scaled = traces.serve_scaled(trace, Demand(DemandPolicy(), 1.1), 1)
        fixed = traces.serve_fixed(trace, traces.smallest_fixed(trace, scaled.warm_share, 1), 1)
        shares.append(scaled.warm_share)
        ratios.append(scaled.idle_seconds / fixed.idle_seconds)
    assert statistics.mean(shares) >= 0.95
    assert statistics.mean(ratios) <= 0.5


@pytest.mark.parametrize("seed", range(10))
def test_whatever_has_happened_a_pool_stays_in_proportion_and_ends_at_zero(seed):
    rng, now, size, total = random.Random(seed), 0, 0, 0
    demand = Demand(DemandPolicy(scale_to_zero_after_seconds=60), 1)
    for _ in range(200):
        now += rng.choice((0, 0.25, 1, 1, 20))
        claims, waiting = rng.choice((1, 3, 50)), rng.choice((0, 0, 9))
        total += claims
        demand.note_ready(rng.uniform(0, 8))
        demand.note_claims(claims, rng.randint(0, claims), now)
        demand.note_waiting("a", waiting, now)
        size = demand.decide(size, now).size
        assert max(waiting, 1) <= size <= 5 * total + 10
    assert sizes_until_idle(demand, size, now)[-1] == (0, now + 60)


def test_a_pool_that_is_taken_over_keeps_its_size_until_its_claims_are_known():
    quiet, busy = (sizing_for(40, demandPolicy={}).demand_in(HUB) for _ in range(2))
    assert sizes_until_idle(quiet, 40, 0) == [(0, 300)]
    for second in range(1, 200):
        busy.note_ready(1)
        busy.note_claims(10, 10, second)
        size = busy.decide(40, second).size
        assert size == 40 if second < 5 else size > 11
    assert size < 25


def test_beside_a_demand_policy_cron_is_a_floor_and_what_a_full_hub_lacks_is_kept_in_a_member():
    noon, policies = at("2026-06-01T12:00Z"), [cron("0 9 * * *", 8, "day"), cron("0 18 * * *", 0, "night")]
    sizing = sizing_for(now=noon, demandPolicy={}, cronPolicies=policies)
    stocks = {
        HUB: Stock(8, available=3, is_full=True),
        "cordoned": Stock(0, takes_claims=False),
        "far": Stock(0),
    }

    wish = sizing.wish(stocks, [], noon)

    assert wish.by_cluster == {HUB: 8, "cordoned": 0, "far": 5}
    assert (wish.decision.reason, wish.again_at) == (Reason.CRON, at("2026-06-01T18:00Z"))


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("2026-03-28T12:00Z", ["2026-03-29T01:00Z", "2026-03-30T00:30Z"]),  # 02:30 does not exist.
        ("2026-10-24T12:00Z", ["2026-10-25T00:30Z", "2026-10-26T01:30Z"]),  # It comes twice.
    ],
)
def test_a_daily_policy_fires_once_on_the_days_when_the_clocks_change(start, expected):
    applied, fired = {"one": at(start)}, []
    for now in range(int(at(start)), int(at(start)) + 2 * 86400, 900):
        timetable = Timetable.of([cron("30 2 * * *", zone="Europe/Berlin")], "UTC", now)
        assert timetable.next_at > now
        for firing in timetable.due(applied, now):
            applied["one"] = firing.at
            fired.append(now)
    assert fired == [at(each) for each in expected]


def test_the_latest_missed_firing_wins_and_a_new_policy_looks_back_one_minute():
    now, long_ago = at("2026-06-01T09:05Z"), at("2026-01-01T00:00Z")
    policies = [cron("0 9 ? * *", 9, "nine"), cron("0 8 * * *", 8, "eight"), cron("0 9 * * *", zone="../x")]
    timetable = Timetable.of(policies, "UTC", now)

    assert timetable.due({}, now) == []
    assert [each.decision.size for each in timetable.due({}, now - 250)] == [9]
    assert [each.decision.size for each in timetable.due({"nine": long_ago, "eight": long_ago}, now)] == [
        8,
        9,
    ]
    [problem] = timetable.problems
    assert "there is no time zone" in problem


@pytest.mark.parametrize(
    ("target", "tolerance", "available", "replicas", "size", "expected"),
    [
        (5, "10%", 4, 4, 4, None),
        (5, "10%", 6, 6, 6, None),
        (5, "10%", 3, 4, 4, 6),
        (5, "10%", 3, 4, 6, None),
        (5, "10%", 9, 9, 9, 5),
        (5, "10%", 9, 9, 5, None),
        ("50%", "10%", 8, 20, 20, None),
        ("50%", "10%", 7, 20, 20, 23),
        ("50%", 1, 12, 20, 20, 18),
    ],
)
def test_the_capacity_policy_steps_outside_its_band(target, tolerance, available, replicas, size, expected):
    policy = CapacityPolicy(target_available=target, tolerance=tolerance)
    step = capacity.step(policy, capacity.Counts(available, replicas), size)
    assert (step and step.size) == expected


def test_the_capacity_policy_samples_first_keeps_its_pauses_and_then_rests():
    def steps(size, available, stepped_at=None, **stock):
        sizing = sizing_for(
            size, stepped_at=stepped_at, maxReplicas=12, capacityPolicy={"targetAvailable": 5}
        )
        now, found = 0, []
        while now < math.inf:
            wish = sizing.wish({HUB: Stock(size, size, available(size), **stock)}, [], now)
            if wish.decision.size == size:
                now = wish.again_at
            else:
                sizing.note_step(now, down=wish.decision.size < size)
                found.append((now, size := wish.decision.size))
        return found

    assert steps(0, lambda size: 0) == [(15, 5), (75, 10), (135, 12)]
    assert steps(0, lambda size: 0, fault="no nodes") == []
    assert steps(10, lambda size: size) == [(15, 5)]
    assert steps(10, lambda size: size, stepped_at=-100) == [(200, 5)]
    assert steps(10, lambda size: 50, announced=50) == []
    assert steps(1, lambda size: 0, announced=2) == [(15, 6), (75, 11), (135, 12)]


def test_shares_are_whole_fair_and_leave_nothing_over():
    rng = random.Random(1)
    for _ in range(300):
        wanted, total = (
            {key: rng.choice((0, 1, 5, 40)) for key in range(rng.randint(0, 9))},
            rng.randint(0, 60),
        )
        shares = fair_shares(wanted, total)
        assert sum(shares.values()) == min(total, sum(wanted.values()))
        for key, share in shares.items():
            assert share == wanted[key] or max(shares.values()) - 1 <= share < wanted[key]


@pytest.mark.parametrize("seed", range(10))
def test_an_owners_pools_never_exceed_its_budget_and_settle_on_fair_shares(seed):
    rng, budget = random.Random(seed), Budget(30)
    pools = [Key(HUB, "team", f"pool-{number}") for number in range(6)]
    sizes, wanted, due = dict.fromkeys(pools, 0), dict.fromkeys(pools, 0), []
    budget.use(Key(HUB, "team", "fixed"), Use(size=4))
    budget.use(Key(HUB, "team", "announced"), Use(size=1, announced=6))
    for turn in range(1000):
        if turn < 100:
            due.append(pool := rng.choice(pools))
            wanted[pool] = rng.choice((0, 1, 3, 50))
        if not due:
            break
        pool = due.pop(rng.randrange(len(due)))
        divided = budget.divide() if budget.ask(pool, Ask(wanted[pool])) else []
        sizes[pool] = budget.granted(pool)
        divided += budget.divide() if budget.use(pool, Use(sizes[pool])) else []
        due = list(dict.fromkeys(due + divided))
        assert sum(sizes.values()) <= 20
    assert sorted(sizes.values()) == sorted(fair_shares(wanted, 20).values())


def test_with_more_pools_than_sandboxes_a_pool_whose_claims_wait_comes_first():
    budget, pools = Budget(2), [Key(HUB, "team", name) for name in ("waits", "busy", "old", "new")]
    for pool, ask in zip(pools, (Ask(1, True), Ask(7), Ask(1), Ask(1)), strict=True):
        budget.ask(pool, ask)
    assert budget.divide() == pools[:2]

import dataclasses
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet.pool_scaler.backoff import Backoff
from sandfleet.pool_scaler.history import History
from sandfleet.pool_scaler.plan import PoolSandboxes, Target, plan
from sandfleet.pool_scaler.status import judge
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.sandboxes.templates import InvalidSpec, Template
from sandfleet.runtime.controller.reconciler import earliest
from tests.support.objects import NOW, sandbox

LOCK = {"agents.kruise.io/lock": "x"}
MEMBER = st.fixed_dictionaries(
    {"ready": st.booleans(), "revision": st.sampled_from(["old", "new"]), "age": st.integers(0, 400)},
    optional={
        "phase": st.just("Failed"),
        "annotations": st.just(LOCK),
        "deletionTimestamp": st.just("2027-01-01T00:00:00Z"),
    },
)


def target(replicas, scale="100%", update="20%"):
    budgets = {"scaleStrategy": {"maxUnavailable": scale}, "updateStrategy": {"maxUnavailable": update}}
    return Target.of({"replicas": replicas, **budgets}, "new")


def group(members, now=NOW, admitted_at=None, crashing_since=None):
    return PoolSandboxes.group(members, now, 300, admitted_at or {}, crashing_since or {})


def names(sandboxes):
    return [each.key.name for each in sandboxes]


@given(st.lists(MEMBER, max_size=15), st.integers(0, 12), st.integers(1, 5), st.integers(1, 5))
def test_no_plan_overshoots_breaks_a_budget_or_touches_a_lock(fields, replicas, scale, update):
    members = group([sandbox(str(n), **each) for n, each in enumerate(fields)])
    decided = plan(target(replicas, scale, update), members, trusted=True)

    assert not any(member.locked for member in [*members.dead, *decided.surplus, *decided.outdated])
    assert len(members) + decided.create - len(decided.surplus) <= replicas
    assert len(decided.surplus) == max(len(members) - replicas, 0)
    assert not decided.create or len(members.starting) + decided.create <= scale
    stock_taken = sum(member.ready for member in decided.outdated)
    assert not stock_taken or len(members.available) - stock_taken >= replicas - update
    assert decided.create or decided.outdated or len(members) >= replicas or len(members.starting) >= scale


@given(st.lists(MEMBER, max_size=15), st.integers(1, 12), st.integers(1, 12))
def test_an_untrusted_revision_costs_one_old_member_at_most_and_never_the_last(fields, replicas, update):
    members = group([sandbox(str(n), **each) for n, each in enumerate(fields)])
    decided = plan(target(replicas, update=update), members, trusted=False)

    old_stock = members.old_stock("new")
    stock_left = sum(member not in [*decided.surplus, *decided.outdated] for member in old_stock)
    assert stock_left >= min(len(old_stock), max(replicas - 1, 1))
    size = len(members) + decided.create - len(decided.surplus)
    assert size <= (2 if replicas == 1 and old_stock else replicas)


@pytest.mark.parametrize("gets_ready", [True, False])
def test_an_update_in_any_order_of_events_keeps_its_budget_and_ends_if_it_can(gets_ready):
    for seed in range(100):
        chance = random.Random(seed)
        replicas, budget = chance.randint(1, 10), chance.randint(1, 10)
        wanted, history = target(replicas, chance.randint(1, 4), budget), History(10)
        pool = {f"old-{n}": sandbox(f"old-{n}", revision="old") for n in range(replicas)}
        for step in range(100):
            if chance.random() < 0.1:
                history = History(10)  # Another leader.
            members = group(pool.values())
            history.review(members, "new", NOW + 10)
            decided = plan(wanted, members, trusted=history.trusts_revision)
            for member in [*decided.surplus, *decided.outdated][: chance.randint(1, 3)]:
                del pool[member.key.name]
            pool |= {f"{step}-{n}": sandbox(f"{step}-{n}", ready=False) for n in range(decided.create)}
            assert sum(member.ready for member in pool.values()) >= max(replicas - budget, 1), seed
            assert len(pool) <= max(replicas, 2), seed
            if gets_ready and members.starting and chance.random() < 0.7:
                name = chance.choice(members.starting).key.name
                pool[name] = sandbox(name)
        stock = [member.revision for member in pool.values() if member.ready]
        assert stock == (["new"] * replicas if gets_ready else ["old"] * max(replicas - 1, 1)), seed


def test_scale_down_goes_from_starting_to_available_and_from_old_revision_to_newest_member():
    members = [
        sandbox("elder", age=9),
        sandbox("young", age=1),
        sandbox("outdated", age=9, revision="old"),
        sandbox("starting", ready=False),
    ]
    surplus = plan(target(0), group(members), trusted=True).surplus
    assert names(surplus) == ["starting", "outdated", "young", "elder"]


def test_a_member_is_given_up_at_its_deadline_unless_it_waits_for_capacity():
    members = [
        sandbox("late", ready=False, age=300),
        sandbox("soon", ready=False, age=290),
        sandbox("no-node", ready=False, age=999, reason="Unschedulable"),
    ]
    grouped = group(members)
    assert (names(grouped.dead), names(grouped.starting)) == (["late"], ["soon", "no-node"])
    assert grouped.next_change_at == NOW + 10


def test_the_deadline_starts_when_the_wait_for_capacity_ends():
    waiting = sandbox("late", ready=False, age=999, reason="Unschedulable")
    scheduled = sandbox("late", ready=False, age=999, reason="PodNotReady")
    history = History(10)
    history.note_change(waiting, scheduled, NOW)

    assert group([scheduled], NOW + 299, history.admitted_at).next_change_at == NOW + 300
    assert group([scheduled], NOW + 300, history.admitted_at).dead
    history.review(group([sandbox("late")]), "new", NOW)
    assert not history.admitted_at


def test_a_paused_member_is_removed_without_blaming_its_template():
    paused = dataclasses.replace(sandbox("paused"), paused=True)
    assert (group([paused]).dead, after(Backoff(), NOW, paused).failures) == ([paused], 0)


@pytest.mark.parametrize("ready", [True, False])
def test_a_member_that_is_claimed_proves_its_revision_only_if_it_was_ready(ready):
    history = History(10)
    history.review(group([OLD, sandbox("crashed", ready=False, phase="Failed")]), "new", NOW)

    history.note_change(None, sandbox("taken", ready=ready, age=-1, annotations=LOCK), NOW + 2)

    assert (history.trusts_revision, history.backoff.failures) == (False, 0 if ready else 1)
    history.review(group([OLD]), "new", NOW + 11)
    assert history.trusts_revision == ready


def test_trust_outlasts_the_member_that_earned_it_but_no_failure_and_no_other_revision():
    def trusts_after(revision, *members):
        history = History(10)
        history.review(group([sandbox("trial", age=10)]), "new", NOW)
        history.review(group(members), revision, NOW)
        return history.trusts_revision

    assert trusts_after("new")
    assert not trusts_after("new", sandbox("crashed", phase="Failed"))
    assert not trusts_after("newer", sandbox("trial", age=10))


OLD = sandbox("old", revision="old")
STARTING = sandbox("starting", ready=False)
NO_IMAGE = dataclasses.replace(sandbox("bad", ready=False), message="ErrImagePull")
NO_NODE = dataclasses.replace(sandbox("homeless", ready=False, reason="Unschedulable"), message="no node")


@pytest.mark.parametrize(
    ("replicas", "members", "reason", "cause", "holds"),
    [
        (1, [OLD, STARTING], "Full", "", True),
        (2, [OLD, STARTING], "Filling", "", False),
        (1, [NO_IMAGE], "MembersFailing", "bad: ErrImagePull", False),
        (2, [NO_IMAGE, NO_NODE], "WaitingForCapacity", "homeless: no node", False),
        (1, [OLD, NO_IMAGE], "RolloutStuck", "bad: ErrImagePull", True),
        (2, [OLD, NO_NODE], "RolloutStuck", "homeless: no node", False),
        (3, [OLD, NO_IMAGE, STARTING], "MembersFailing", "bad: ErrImagePull", False),
    ],
)
def test_the_condition_says_why_a_pool_is_short_or_outdated(replicas, members, reason, cause, holds):
    metadata = {"name": "pool", "namespace": "default", "uid": "pool", "resourceVersion": "1"}
    pool = Pool.read("hub", {"metadata": metadata, "spec": {"replicas": replicas}})
    verdict = judge(pool, "new", group(members), Backoff())
    assert (verdict.reason, verdict.message.endswith(cause), verdict.holds) == (reason, True, holds)


class Rollout:
    """A pool with old stock, whose history hears of each change. Times are seconds after NOW."""

    def __init__(self):
        self.history, self.sandboxes = History(10), {"old": OLD}
        self.trusts(0)

    def change(self, at, name, **fields):
        old = self.sandboxes.get(name)
        if "ready" in fields:
            fields = {"ready_changed_at": NOW + int(at), "reason": "", "message": ""} | fields
        self.sandboxes[name] = dataclasses.replace(old or sandbox(name, ready=False, age=-int(at)), **fields)
        self.history.note_change(old, self.sandboxes[name], NOW + at)

    def start(self, at, name):
        self.change(at, name)
        self.change(at, name, ready=True)

    def crash(self, at, name, reason="Exited"):
        self.change(at, name, ready=False, reason=reason, message="code 1")

    def delete(self, at, name):
        self.history.note_change(self.sandboxes.pop(name), None, NOW + at)

    def members(self, at):
        return group(self.sandboxes.values(), NOW + at, crashing_since=self.history.trust.crashing_since)

    def trusts(self, at):
        self.history.review(self.members(at), "new", NOW + at)
        return self.history.trusts_revision


@pytest.mark.parametrize("claimed", [False, True])
def test_a_revision_is_trusted_once_a_member_has_stayed_ready(claimed):
    pool = Rollout()
    pool.start(0.5, "trial")
    pool.change(1, "trial", locked=claimed)
    assert not pool.trusts(10.25)
    assert pool.history.trust.next_change_at(pool.members(10.25), NOW + 10.25) == NOW + 10.5
    assert pool.trusts(10.5)
    assert pool.history.trust.next_change_at(pool.members(11), NOW + 11) is None


@pytest.mark.parametrize("reason", ["StartContainerFailed", "Exited", "OOMKilled", "PodNotReady"])
@pytest.mark.parametrize("run", [1, 15, 59])
def test_a_member_that_crashes_in_a_loop_wins_no_trust_back_and_is_given_up(reason, run):
    pool = Rollout()
    pool.start(0, "trial")
    assert pool.trusts(run) == (run >= 10)
    for at in range(run, run + 300, run + 1):
        pool.crash(at, "trial", reason)
        assert not pool.trusts(at)
        assert not pool.members(at).dead
        pool.change(at + 1, "trial", ready=True)
        assert not pool.trusts(at + 1 + run)
        assert pool.history.trust.crash == "trial: code 1"
    pool.crash(at + 1 + run, "trial", reason)
    assert names(pool.members(at + 1 + run).dead) == ["trial"]


def test_a_restart_that_shows_only_in_the_time_of_the_condition_is_a_crash():
    pool = Rollout()
    pool.start(0, "trial")
    pool.change(5, "trial", ready=True)
    assert (pool.trusts(19), pool.trusts(20)) == (False, True)


@pytest.mark.parametrize(("reason", "trusted"), [("OOMKilled", False), ("PodNotReady", True)])
def test_an_elder_withdraws_trust_by_a_crash_but_not_by_a_failed_probe_also_under_a_new_leader(
    reason, trusted
):
    pool = Rollout()
    pool.start(0, "steady")
    pool.start(0, "elder")
    assert pool.trusts(10)
    pool.crash(600, "elder", reason)
    assert pool.trusts(600) == trusted
    pool.history = History(10)
    assert pool.trusts(600) == trusted


@pytest.mark.parametrize("recovers", [True, False])
def test_one_flaky_member_halts_a_rollout_only_until_it_recovers_or_is_replaced(recovers):
    pool = Rollout()
    pool.start(0, "steady")
    pool.start(10, "flaky")
    pool.crash(12, "flaky")
    assert not pool.trusts(299)
    if recovers:
        pool.change(301, "flaky", ready=True)
    else:
        assert not pool.trusts(312)
        pool.delete(312, "flaky")
        pool.start(313, "later")
    assert (pool.trusts(325), pool.history.trust.crash) == (True, "")


@pytest.mark.parametrize("crashes_at", [2, 11])
def test_a_claimed_member_that_crashes_counts_only_against_a_revision_on_trial(crashes_at):
    pool = Rollout()
    pool.start(0, "trial")
    pool.change(1, "trial", locked=True)
    pool.trusts(crashes_at)
    pool.crash(crashes_at, "trial")
    assert (pool.trusts(99), pool.history.trust.crash) == (
        (True, "") if crashes_at > 10 else (False, "trial: Exited, after its claim")  # Not its output.
    )


@pytest.mark.parametrize("change", [{"images": ("other",)}, {"paused": True}, {"deleting": True}])
def test_a_claimed_member_that_its_owner_stops_or_alters_counts_neither_way(change):
    pool = Rollout()
    pool.start(0, "trial")
    pool.change(1, "trial", locked=True, **change)
    assert not pool.trusts(99)
    pool.crash(99, "trial")
    assert not pool.history.trust.crash


@pytest.mark.parametrize(("crashed_after", "trusted_at"), [(None, 10), (1, 12), (5, 914)])
def test_short_claims_add_up_to_trust_but_not_while_they_may_hide_a_crash(crashed_after, trusted_at):
    pool = Rollout()
    if crashed_after:
        pool.start(-crashed_after, "flaky")
        pool.crash(0, "flaky")
        pool.delete(0, "flaky")
    at = 0
    while not pool.trusts(at) and at < 2000:
        for name in ("one", "overlapping"):
            pool.start(at, name)
            pool.change(at, name, locked=True)
        at += 2
        pool.delete(at, "one")
        pool.delete(at, "overlapping")
    assert at == trusted_at


def test_the_condition_names_a_crash_also_while_the_member_is_up():
    metadata = {"name": "pool", "namespace": "default", "uid": "pool", "resourceVersion": "1"}
    pool = Pool.read("hub", {"metadata": metadata, "spec": {"replicas": 2}})
    for other, reason in ((OLD, "RolloutStuck"), (STARTING, "MembersFailing")):
        verdict = judge(pool, "new", group([other, sandbox("trial")]), Backoff(), "trial: code 1")
        assert (verdict.reason, verdict.message.endswith("trial: code 1")) == (reason, True)


@pytest.mark.parametrize(("budget", "expected"), [(3, 3), ("3", 3), ("1%", 1), ("25%", 3), ("200%", 20)])
def test_a_percentage_is_rounded_up(budget, expected):
    assert target(10, scale=budget).max_starting == expected


@pytest.mark.parametrize("budget", [0, -1, "0%", "", "1.5", "20 %", "many", "٣"])
def test_a_budget_that_would_stop_the_pool_is_refused(budget):
    with pytest.raises(InvalidSpec, match=r"spec\.scaleStrategy\.maxUnavailable"):
        target(10, scale=budget)


def test_one_timer_is_not_lost_beside_none():
    assert (earliest(None, 5), earliest(7, None, 5), earliest(None)) == (5, 5, None)


def after(backoff, now, *members):
    return backoff.after(group(members, now), "new", now, 10)


def test_failures_double_the_pause_up_to_five_minutes_even_beside_an_old_healthy_member():
    backoff, now, pauses = Backoff(), NOW, []
    for _ in range(11):
        for name in ("crashed", "crashed-too"):
            backoff = after(
                backoff, now, sandbox("old", age=99), sandbox(name, phase="Failed", age=NOW - now)
            )
        assert backoff.allowed(10, 0, now) == 0
        pauses.append(backoff.until - now)
        now = backoff.until
    assert pauses == [1, 2, 4, 8, 16, 32, 64, 128, 256, 300, 300]
    assert (backoff.allowed(10, 0, now), backoff.allowed(10, 1, now)) == (1, 0)


def test_a_later_member_that_lasts_ends_the_backoff_and_an_old_ones_death_starts_none():
    backoff = after(Backoff(), NOW, sandbox("crashed", phase="Failed"))
    assert after(backoff, NOW + 10, sandbox("later", age=-1)).failures == 1
    assert after(backoff, NOW + 11, sandbox("later", age=-1)).failures == 0
    assert after(Backoff(), NOW, sandbox("evicted", phase="Failed", age=600)).failures == 0


def test_g11_the_revision_of_a_template_is_the_same_in_every_release():
    assert Template({"spec": {"b": 1, "a": 2}}).revision == "4cdbf4fc31"

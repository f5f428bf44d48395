import dataclasses
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet.pool_scaler.backoff import Backoff
from sandfleet.pool_scaler.history import History
from sandfleet.pool_scaler.plan import Members, Target, plan
from sandfleet.pool_scaler.status import judge
from sandfleet.resources.pool import Pool
from sandfleet.resources.templates import InvalidSpec, Template
from sandfleet.runtime.reconciler import earliest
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


def group(members, now=NOW, admitted_at=None):
    return Members.group(members, now, 300, admitted_at or {})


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
    fields = [each | {"ready": each["ready"] and each["revision"] == "old"} for each in fields]
    members = group([sandbox(str(n), **each) for n, each in enumerate(fields)])
    decided = plan(target(replicas, update=update), members, trusted=False)

    stock_left = len(members.available) - sum(m.ready for m in [*decided.surplus, *decided.outdated])
    assert stock_left >= min(len(members.available), max(replicas - 1, 1))
    size = len(members) + decided.create - len(decided.surplus)
    assert size <= (2 if replicas == 1 and members.available else replicas)


@pytest.mark.parametrize("gets_ready", [True, False])
def test_an_update_in_any_order_of_events_keeps_its_budget_and_ends_if_it_can(gets_ready):
    for seed in range(100):
        chance = random.Random(seed)
        replicas, budget = chance.randint(1, 10), chance.randint(1, 10)
        wanted, history = target(replicas, chance.randint(1, 4), budget), History()
        pool = {f"old-{n}": sandbox(f"old-{n}", revision="old") for n in range(replicas)}
        for step in range(100):
            if chance.random() < 0.1:
                history = History()  # Another leader.
            members = group(pool.values())
            history.review(members, "new", NOW)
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
    history = History()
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
    history = History()
    history.review(group([sandbox("crashed", ready=False, phase="Failed")]), "new", NOW)

    history.note_change(None, sandbox("taken", ready=ready, age=-1, annotations=LOCK), NOW + 2)

    assert (history.trusts_revision, history.backoff.failures) == (ready, 0 if ready else 1)


def test_trust_outlasts_the_member_that_earned_it_but_no_failure_and_no_other_revision():
    def trusts_after(revision, *members):
        history = History()
        history.review(group([sandbox("trial")]), "new", NOW)
        history.review(group(members), revision, NOW)
        return history.trusts_revision

    assert trusts_after("new")
    assert not trusts_after("new", sandbox("crashed", phase="Failed"))
    assert not trusts_after("newer", sandbox("trial"))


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
    return backoff.after(group(members, now), "new", now)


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

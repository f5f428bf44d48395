import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet.pool_scaler.backoff import Backoff
from sandfleet.pool_scaler.plan import Members, Target, plan
from sandfleet.resources.templates import InvalidSpec, Template
from sandfleet.runtime.reconciler import earliest
from tests.support.objects import NOW, sandbox

MEMBER = st.fixed_dictionaries(
    {"ready": st.booleans(), "revision": st.sampled_from(["old", "new"]), "age": st.integers(0, 400)},
    optional={
        "phase": st.just("Failed"),
        "annotations": st.just({"agents.kruise.io/lock": "x"}),
        "deletionTimestamp": st.just("2027-01-01T00:00:00Z"),
    },
)


def target(replicas, scale="100%", update="20%"):
    budgets = {"scaleStrategy": {"maxUnavailable": scale}, "updateStrategy": {"maxUnavailable": update}}
    return Target.of({"replicas": replicas, **budgets}, "new")


def names(sandboxes):
    return [each.key.name for each in sandboxes]


@given(st.lists(MEMBER, max_size=15), st.integers(0, 12), st.integers(1, 5), st.integers(1, 5))
def test_no_plan_overshoots_breaks_a_budget_or_touches_a_lock(fields, replicas, scale, update):
    members = Members.group([sandbox(str(n), **each) for n, each in enumerate(fields)], NOW, 300)
    decided = plan(target(replicas, scale, update), members)

    assert not any(member.locked for member in [*members.dead, *decided.surplus, *decided.outdated])
    assert len(members) + decided.create - len(decided.surplus) <= replicas
    assert len(decided.surplus) == max(len(members) - replicas, 0)
    assert not decided.create or len(members.starting) + decided.create <= scale
    stock_taken = sum(member.ready for member in decided.outdated)
    assert not stock_taken or len(members.available) - stock_taken >= replicas - update
    assert decided.create or decided.outdated or len(members) >= replicas or len(members.starting) >= scale


def test_scale_down_goes_from_starting_to_available_and_from_old_revision_to_newest_member():
    members = [
        sandbox("elder", age=9),
        sandbox("young", age=1),
        sandbox("outdated", age=9, revision="old"),
        sandbox("starting", ready=False),
    ]
    surplus = plan(target(0), Members.group(members, NOW, 300)).surplus
    assert names(surplus) == ["starting", "outdated", "young", "elder"]


def test_a_member_is_given_up_at_its_deadline_unless_it_waits_for_capacity():
    members = [
        sandbox("late", ready=False, age=300),
        sandbox("soon", ready=False, age=290),
        sandbox("no-node", ready=False, age=999, reason="Unschedulable"),
    ]
    grouped = Members.group(members, NOW, 300)
    assert (names(grouped.dead), names(grouped.starting)) == (["late"], ["soon", "no-node"])
    assert grouped.next_change_at == NOW + 10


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
    return backoff.after(Members.group(members, now, 300), "new", now)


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

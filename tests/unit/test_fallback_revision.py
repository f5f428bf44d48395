"""Refilling from a pool's last good revision."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet.pool_scaler.history import History
from sandfleet.pool_scaler.plan import PoolSandboxes, Target, plan
from sandfleet.pool_scaler.revisions import good_after, was_edited_at_size_zero
from sandfleet.reflector.kinds.sandbox_set import SandboxSets
from sandfleet.reflector.model.references import Reference
from sandfleet.resources.sandboxes.last_good import MAX_BYTES, keeping, last_good
from sandfleet.resources.sandboxes.templates import template_of
from tests.support.objects import NOW, sandbox

MEMBER = st.fixed_dictionaries(
    {"ready": st.booleans(), "revision": st.sampled_from(["older", "good", "new"]), "age": st.integers(0, 9)}
)


def group(*members):
    return PoolSandboxes.group(members, NOW, 300, {}, {})


def template(image, **spec):
    return template_of({"template": {"spec": {"containers": [{"image": image}], "os": None}}, **spec}, None)


def settle(fields, replicas, max_starting, gets_ready):
    """The members once the plan has nothing left to do, if only one revision gets ready."""
    pool = [sandbox(str(n), **each) for n, each in enumerate(fields)]
    for step in range(50):
        decided = plan(Target(replicas, "new", max_starting, 1), group(*pool), trusted=False, fallback="good")
        made = ["new"] * decided.create + ["good"] * decided.refill
        if not (made or decided.surplus or decided.outdated):
            return pool
        pool = [each for each in pool if each not in (*decided.surplus, *decided.outdated)]
        pool += [sandbox(f"{step}-{n}", revision=r, ready=r == gets_ready) for n, r in enumerate(made)]
    raise AssertionError("it never settles")


@given(st.lists(MEMBER, max_size=12), st.integers(1, 8), st.integers(1, 4))
def test_a_revision_that_never_gets_ready_costs_one_member_whatever_was_claimed(fields, replicas, budget):
    fields = [each | {"ready": True} if each["revision"] == "good" else each for each in fields]
    pool = settle(fields, replicas, budget, "good")
    assert len(group(*pool).available) >= max(replicas - 1, 1)
    assert len(pool) == max(replicas, 2)


@given(st.lists(MEMBER, max_size=12), st.integers(1, 8), st.integers(1, 4))
def test_a_last_good_revision_that_no_longer_starts_leaves_room_for_the_trial(fields, replicas, budget):
    assert any(member.revision == "new" for member in settle(fields, replicas, budget, "new"))


def test_a_trusted_rollout_whose_members_wait_keeps_them_and_its_stock_and_refills():
    members = group(*(sandbox(f"n{n}", ready=False) for n in range(2)), sandbox("old", revision="good"))
    decided = plan(Target(5, "new", 5, 5), members, trusted=True, fallback="good")
    assert (decided.create, decided.outdated, decided.refill) == (0, [], 2)


def test_failing_refills_have_a_backoff_of_their_own():
    history = History(10)
    history.review(group(sandbox("dead", revision="good", phase="Failed")), "new", NOW, "good")
    assert (history.fallback_backoff.allowed(5, 0, NOW), history.backoff.allowed(1, 0, NOW)) == (0, 1)


def test_the_status_gives_the_template_back_whole_up_to_its_limit():
    volumes = [{"metadata": {"name": "home"}, "spec": {}}]
    kept = template("a", volumeClaimTemplates=volumes, runtimes=[{"name": "agent-runtime"}])
    status = keeping({}, kept)
    assert (last_good(status), keeping(status, kept)) == (kept, {})
    assert last_good(status | keeping(status, template("x" * MAX_BYTES))) is None


def test_a_member_cluster_keeps_the_secrets_of_the_last_good_revision():
    pod = {"spec": {"containers": [{"envFrom": [{"secretRef": {"name": "earlier"}}]}]}}
    copy = {"spec": {}, "status": keeping({}, template_of({"template": pod}, None))}
    assert list(SandboxSets().references_of(copy)) == [Reference("secret", "earlier")]


def test_a_revision_becomes_the_last_good_one_when_its_rollout_is_complete():
    old, new = template("a"), template("b")
    rolled, stock = sandbox("new", revision=new.revision), sandbox("old", revision=old.revision)
    assert good_after(old, new, group(rolled), proven=True) == new
    assert good_after(old, new, group(rolled, stock), proven=True) == old
    assert good_after(old, new, group(rolled), proven=False) == old
    assert good_after(None, new, group(rolled), proven=False) == new
    assert good_after(None, new, group(), proven=False) is None


@pytest.mark.parametrize(
    ("updated", "replicas", "expected"), [("good", 0, True), ("good", 3, False), ("stuck", 0, False)]
)
def test_only_an_edit_of_a_settled_empty_pool_drops_the_last_good_revision(updated, replicas, expected):
    status = {"currentRevision": "good", "updateRevision": updated, "replicas": replicas}
    assert was_edited_at_size_zero(status, group(), "new") == expected

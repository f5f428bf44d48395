"""The claimer's decisions about snapshots and forks."""

from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from sandfleet.claimer.allocation.claim_run import ClaimRun
from sandfleet.claimer.allocation.restorer import Restorer
from sandfleet.claimer.allocation.runner import ClaimRunner
from sandfleet.claimer.model import steps
from sandfleet.claimer.model.claim_state import Candidate
from sandfleet.claimer.model.policy import OwnerPolicy
from sandfleet.claimer.model.recovery import recovered_record
from sandfleet.claimer.model.request import resolve_options
from sandfleet.claimer.model.snapshot import check_restorable, describe, read_snapshot
from sandfleet.claimer.state.snapshots import Snapshots
from sandfleet.kube import HUB, NotServed
from sandfleet.messages.base import format_time
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.requests import ClaimRequest
from sandfleet.messages.snapshots import ForkRequest, SnapshotRequest
from sandfleet.runtime.caching.store import Store
from tests.support.claimers import POOL, returning
from tests.support.objects import NOW
from tests.unit.test_claim_steps import BEGUN, HELD, IN_SETUP, READY, WITH_AGENT, decide, submitted

ASK = {"snapshot": "ready"}


def snapshot(uid, phase="Succeeded", **notes):
    annotations = {f"sandfleet.io/{name.replace('_', '-')}": value for name, value in notes.items()}
    meta = {
        "namespace": "default",
        "name": uid,
        "uid": uid,
        "resourceVersion": "1",
        "annotations": annotations,
    }
    return read_snapshot(
        HUB,
        {
            "metadata": meta | {"creationTimestamp": format_time(NOW)},
            "spec": {"snapshotName": "ready"},
            "status": {"phase": phase, "owner": "alice"},
        },
    )


def test_a_sandbox_is_handed_out_only_after_each_step_of_its_restore():
    restored = IN_SETUP.restored("boot")
    for record, seen, expected in [
        (BEGUN, {}, steps.FindSnapshot),
        (BEGUN, {"pool": POOL, "candidate": Candidate(WITH_AGENT, "update")}, steps.MatchImage),
        (IN_SETUP, {"sandbox": READY}, steps.Restore),
        (restored, {"sandbox": READY}, steps.Restore),
        (restored, {"sandbox": READY, "is_restored": True}, steps.SetUp),
        (restored, {"sandbox": HELD}, steps.ConfirmRestore),
        (restored, {"sandbox": HELD, "is_restore_confirmed": True}, steps.HandOut),
    ]:
        assert type(decide(record, ask=ASK, **seen)) is expected
    assert restored.abandoning("bad").locking(IN_SETUP.intent).restored_boot is None


def test_a_pool_cannot_have_a_half_restored_sandbox_reserved():
    assert not resolve_options(
        submitted(**ASK), {"reserveFailedSandbox": True}, OwnerPolicy()
    ).reserve_failed_sandbox


def test_a_lost_record_gets_its_snapshot_back_from_the_sandbox():
    locked = replace(READY, holder=replace(READY.holder, snapshot="snap-1"))
    assert submitted(**ASK).as_decided(recovered_record([locked], None, NOW)).request.snapshot == "snap-1"


def test_a_claim_without_a_snapshot_has_the_digest_that_the_release_gave_it():
    assert ClaimRequest.check({"id": "job", "pool": "pool"}).digest() == "d577b50748475d5241704d0b"


@pytest.mark.parametrize(
    ("model", "fields", "words"),
    [
        (ClaimRequest, {}, "pool: required"),
        (ClaimRequest, {"snapshot": "a b"}, "snapshot: 'a b' must be"),
        (ClaimRequest, ASK | {"reserveFailedSandbox": True}, "snapshot rules out"),
        (SnapshotRequest, {"sandbox": "a", "name": "snap-" + "a" * 20}, "name: must not have the form"),
        (SnapshotRequest, {"sandbox": "a", "keepForever": True, "retentionSeconds": 5}, "not both"),
        (ForkRequest, {"sandbox": "a", "memory": True}, "memory: a snapshot or fork keeps files"),
        (ForkRequest, {"sandbox": "a", "count": 101}, "count: "),
    ],
)
def test_a_bad_request_is_refused_by_name(model, fields, words):
    with pytest.raises(SandfleetError, match=words):
        model.check({"id": "job", **fields})


def test_a_name_moves_only_to_a_complete_snapshot_and_never_back():
    old, later = snapshot("old"), format_time(NOW + 1)
    for phase, names in (
        ("Creating", ["ready", None]),
        ("Failed", ["ready", None]),
        ("Succeeded", [None, "ready"]),
    ):
        owned = [old, snapshot("new", phase, asked_at=later)]
        assert [describe(each, owned).name for each in owned] == names
    moved = snapshot("old", name_moved="true")
    assert describe(moved, [moved]).name is None


def test_damage_stops_claims_for_a_while():
    damaged = snapshot("one", damaged_at=format_time(NOW))
    with pytest.raises(SandfleetError, match="data_loss"):
        check_restorable(damaged, NOW + 500)
    check_restorable(damaged, NOW + 700)


async def test_a_missing_crd_is_named():
    async def relist(*_):
        raise NotServed("404")

    cache = SimpleNamespace(index=Store().index, relist=relist)
    with pytest.raises(SandfleetError, match="the CRD of Checkpoint"):
        await Snapshots(None, None, cache, None, None).current("alice")


@pytest.mark.parametrize(("own", "locked_with"), [(None, {"allowInternetAccess": False}), ({}, {})])
async def test_g14_a_claimer_that_takes_over_an_intent_locks_with_the_snapshots_rules(own, locked_with):
    closed, seen = replace(snapshot("closed"), network='{"allowInternetAccess": false}'), []

    async def lock(run, *_, **__):
        seen.append(run.claim.request.network.plain())

    restorer = Restorer(None, SimpleNamespace(find_held=partial(returning, closed)), None, None)
    runner = SimpleNamespace(
        restorer=restorer, locker=SimpleNamespace(lock=lock), checks=SimpleNamespace(options=id)
    )
    run = ClaimRun(submitted(**ASK, network=own), None, None, None, None)
    run.revise(IN_SETUP.restoring(closed.id, "default", "pool"))

    await ClaimRunner._take(runner, run, steps.Lock(IN_SETUP.intent, may_write=True))

    assert seen == [locked_with]

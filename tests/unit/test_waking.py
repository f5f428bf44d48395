"""When traffic resumes a sandbox and for how long, and which sandboxes pause when idle."""

import pytest

from sandfleet.claimer.frontends.sandbox_claims.spec import ClaimSpec
from sandfleet.claimer.model import pause as patches
from sandfleet.claimer.model.fork import child_request
from sandfleet.claimer.model.policy import OwnerPolicy
from sandfleet.claimer.model.request import resolve_options
from sandfleet.claimer.model.waking import wake_patch
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.internal import WakeNeed
from sandfleet.messages.snapshots import ForkRequest
from sandfleet.resources import names
from sandfleet.resources.declared import Declared
from sandfleet.resources.sandboxes.pauses import PauseStep, SavedState, annotating
from sandfleet.resources.sandboxes.recovery import rolled_back, without_memory
from tests.support.objects import NOW, sandbox_object
from tests.unit.test_pauses import OPEN, after, due, pausing, running
from tests.unit.test_terms import merged, read


def woken(obj, policy=OPEN, now=NOW, **need):
    return read(after(obj, wake_patch, policy, WakeNeed(sandbox="a", **need), now))


def frozen(**claim):
    obj = pausing(running(**{"autoResume": True} | claim))
    saved = SavedState(name="saved", uid="uid", at=NOW, images=read(obj).images)
    return merged(obj, annotating(read(obj).pause.annotation(step=PauseStep.KEPT), saved.annotation()))


@pytest.mark.parametrize(
    ("pauses", "lifetime", "limit", "expected"),
    [
        (True, 5, None, 300),
        (True, 900, None, 900),
        (True, 900, 400, 400),
        (True, 5, 100, 100),
        (False, 900, None, 900),
        (False, 100, None, 300),
        (False, 100, 200, 200),
        (False, 5, None, 3600),
    ],
)
def test_a_woken_sandbox_runs_for_five_minutes_or_more_within_its_owners_limit(
    pauses, lifetime, limit, expected
):
    obj = frozen(pauseOnExpiry=pauses, lifetimeSeconds=lifetime)
    sandbox = woken(obj, OwnerPolicy(max_lifetime_seconds=limit))
    assert not sandbox.paused
    assert (sandbox.pause_at if pauses else sandbox.shutdown_at) - NOW == expected


def test_traffic_waits_for_a_callers_pause_unless_that_would_lose_a_request():
    obj = running(autoResume=True)
    assert not woken(due(obj)).paused
    assert woken(pausing(obj)).paused
    assert woken(pausing(obj), is_sent=True).paused
    assert woken(pausing(obj, mode="files")).paused
    assert not woken(pausing(obj, mode="files"), is_sent=True).paused


def test_traffic_repeats_no_failed_resume_uses_no_revoked_token_and_moves_no_scheduled_pause():
    failed = merged(frozen(), annotating({names.RESUME_FAILED_ANNOTATION: "PodRefused: no"}))
    assert woken(failed, has_begun=True).paused
    assert not woken(failed).paused
    revoked = merged(frozen(), annotating({names.TOKEN_GENERATION_ANNOTATION: "new"}))
    assert woken(revoked).paused
    assert not woken(revoked, token_generation="new").paused
    assert woken(pausing(running(autoResume=True), after_seconds=9)).pause_at == NOW + 9


@pytest.mark.parametrize(
    ("obj", "problem"),
    [
        (frozen(autoResume=False), "wrong_state: .* has no autoResume"),
        (after(frozen(), rolled_back, "second", "pod_lost", NOW), "data_loss: it has lost its changes"),
        (merged(frozen(), without_memory(read(frozen()).pause, "evicted", NOW)), "data_loss: .* its memory"),
    ],
)
def test_g12_traffic_accepts_no_loss(obj, problem):
    with pytest.raises(SandfleetError, match=problem):
        woken(obj)


def test_a_callers_pause_does_not_depend_on_idleness_though_an_idle_pause_began_it():
    obj = running(pauseWhenIdleSeconds=7)
    idle = merged(obj, patches.begin_patch(read(obj), OPEN, "first", NOW, idle_seconds=7))
    assert (read(idle).pause.idle_seconds, read(pausing(idle)).pause.idle_seconds) == (7, 0)
    called_off = read(after(idle, patches.call_off_patch, NOW))
    assert (called_off.paused, called_off.shutdown_at) == (False, read(obj).shutdown_at)


@pytest.mark.parametrize(("wakes", "idle"), [(True, 7), (False, 0)])
def test_a_fork_and_a_sandbox_claim_pass_both_options_on_whatever_the_pools_defaults(wakes, idle):
    options = {"autoResume": wakes, "pauseWhenIdleSeconds": idle}
    source = read(merged(running(**options), {"metadata": {"labels": {names.POOL_LABEL: "pool"}}}))
    child = child_request(ForkRequest(id="fork", sandbox=source.id), source, {})
    assert options.items() <= child.model_dump(exclude_unset=True).items()

    spec = {"templateName": "pool", **options}
    claim = ClaimSpec.read(Declared.read("hub", sandbox_object("job") | {"spec": spec}), NOW, spec)
    defaults = {"autoResume": not wakes, "pauseWhenIdleSeconds": 99}
    resolved = resolve_options(claim.replica(0, NOW, NOW), defaults, OPEN)
    assert (resolved.auto_resume, resolved.idle_seconds) == (wakes, idle)

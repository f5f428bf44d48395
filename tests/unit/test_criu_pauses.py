"""The steps of a pause whose saved state may have the processes."""

from types import SimpleNamespace

import pytest

from sandfleet.claimer.model import pause as patches
from sandfleet.claimer.model.pause import Work, next_work
from sandfleet.claimer.model.pause_requests import resume_request_patch
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.requests import ResumeRequest
from sandfleet.pod_keeper.pauses import must_free_pod
from sandfleet.pod_keeper.status import NOT_READY, Observation, during_pause
from tests.support.objects import NOW
from tests.unit.test_pauses import OPEN, after, pausing, running
from tests.unit.test_terms import merged, read
from tests.unit.test_waking import woken

NEW_POD = {"phase": "Resuming", "podInfo": {"podUID": "new"}}
RESTORING = {"conditions": [{"type": "Ready", "status": "False", "reason": "Restoring"}]}


def saved(why_not=None):
    checkpoint = SimpleNamespace(key=SimpleNamespace(name="pause-first-0"), uid="uid", image="", image_id="")
    checkpoint.has_processes, checkpoint.why_no_processes = not why_not, why_not
    return after(pausing(running()), patches.saved_patch, checkpoint, NOW)


def restoring(**fields):
    asked = after(saved(), resume_request_patch, OPEN, ResumeRequest(sandbox="a", **fields), NOW)
    return merged(asked, {"status": NEW_POD | RESTORING})


def test_g12_the_pod_goes_only_if_the_processes_are_saved():
    dumped, frozen = read(saved()), read(saved("it uses inotify"))

    assert (must_free_pod(dumped), must_free_pod(frozen)) == (True, False)
    assert dumped.pause.mode == frozen.pause.mode == "memory"
    assert frozen.explanation.endswith("CRIU cannot save its processes: it uses inotify")


def test_g12_restored_processes_run_only_once_their_dump_can_no_longer_be_restored():
    assert next_work(read(restoring())) is Work.RESTORE

    sandbox = read(after(restoring(), patches.restored_dump_patch, True))

    assert (next_work(sandbox), sandbox.pause.pod_uid, sandbox.awaits_restore) == (Work.THAW, "new", False)


@pytest.mark.parametrize("came_too_late", [False, True])
def test_memory_that_was_dropped_never_runs_again(came_too_late):
    sandbox = read(after(restoring(drop_memory=True), patches.restored_dump_patch, came_too_late))

    assert (must_free_pod(sandbox), sandbox.pause is not None) == (came_too_late, came_too_late)


def test_g12_a_restore_that_fails_costs_at_most_the_memory():
    failure = SandfleetError(Code.SETUP_FAILED, "criu restore failed")
    refused = read(after(restoring(), patches.failed_restore_patch, failure, NOW))
    accepted = read(after(restoring(accept_data_loss=True), patches.failed_restore_patch, failure, NOW))

    assert refused.paused and refused.pause.restores_processes and "dropMemory" in refused.explanation
    assert (accepted.paused, accepted.pause.mode, accepted.loss.what) == (False, "files", "memory")
    assert all(each.awaits_restore and must_free_pod(each) for each in (refused, accepted))


def test_g12_a_restore_of_processes_goes_on_although_their_readiness_probe_fails():
    def shown(obj, reason=NOT_READY):
        return during_pause(read(obj), Observation("Resuming", reason, pod=object())).reason

    not_begun = merged(restoring(), {"status": {"conditions": []}})

    assert (shown(restoring()), shown(restoring(), "Exited")) == ("Restoring", "Exited")
    assert shown(not_begun) == shown(restoring(drop_memory=True)) == NOT_READY


def test_a_request_that_is_in_the_pod_calls_off_a_pause_that_would_delete_the_pod():
    obj = pausing(merged(running(autoResume=True), {"spec": {"agent": {"criu": True}}}))

    assert woken(obj).paused and not woken(obj, is_sent=True).paused

"""The decisions about what a pause keeps."""

import pytest

from sandfleet.claimer.model import pause as patches
from sandfleet.claimer.model.pause import Work, next_work
from sandfleet.claimer.model.policy import OwnerPolicy
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.requests import PauseRequest, ResumeRequest
from sandfleet.pod_keeper.pauses import must_free_pod
from sandfleet.resources.sandboxes.pauses import most_kept
from tests.support.objects import NOW
from tests.unit.test_terms import locked, merged, read

OPEN = OwnerPolicy()
VOLUMES = {"spec": {"volumeClaimTemplates": [{}]}}
FULL = SandfleetError(Code.UNAVAILABLE, "the snapshot store is full")


def running(**claim):
    return merged(locked(OPEN, **claim), {"spec": {"agent": {}}, "status": {"podInfo": {"podUID": "pod"}}})


def after(obj, patch_for, *arguments):
    return merged(obj, patch_for(read(obj), *arguments))


def pausing(obj, **fields):
    return after(obj, patches.pause_request_patch, OPEN, PauseRequest(sandbox="a", **fields), "first", NOW)


def due(obj):
    return after(merged(obj, {"spec": {"paused": True}}), patches.begin_patch, OPEN, "first", NOW)


@pytest.mark.parametrize(
    ("probe", "mode"),
    [
        (None, "memory"),
        ({"httpGet": {"port": 49983}}, "memory"),
        ({"tcpSocket": {"port": "agent"}}, "memory"),
        ({"httpGet": {"port": "web"}}, "files"),
        ({"exec": {"command": ["true"]}}, "files"),
        ("nonsense", "files"),
    ],
)
def test_only_a_liveness_probe_of_the_agent_lets_a_sandbox_freeze(probe, mode):
    ports = [{"name": "web", "containerPort": 80}, {"name": "agent", "containerPort": 49983}]
    assert most_kept({"livenessProbe": probe, "ports": ports}, {}) == mode


@pytest.mark.parametrize(
    ("obj", "expected"),
    [
        (pausing(merged(running(), VOLUMES)), None),
        (pausing(running(), accept_data_loss=True), None),
        (due(running(pauseOnExpiry=True, acceptDataLoss=True)), None),
        (pausing(running()), "data_loss"),
        (due(running(pauseOnExpiry=True)), "data_loss"),
        (pausing(merged(running(), VOLUMES), mode="files"), "invalid"),
    ],
)
def test_an_agent_without_snapshots_keeps_volumes_only_where_no_more_was_promised(obj, expected):
    sandbox = read(after(obj, patches.cannot_save_patch, "it is too old", NOW))
    refusal = sandbox.pause_failure and sandbox.pause_failure.split(": ")[1]
    assert (refusal, sandbox.paused, must_free_pod(sandbox)) == (expected, not expected, not expected)


@pytest.mark.parametrize("claim", [{}, {"pauseOnExpiry": True, "pausedRetentionSeconds": 60}])
def test_g12_a_failed_pause_gives_back_its_times_and_a_timed_one_keeps_its_pod(claim):
    before = running(**claim)
    undone = read(after(pausing(before, mode="files"), patches.failed_save_patch, FULL, NOW))
    assert (undone.pause_at, undone.shutdown_at) == (read(before).pause_at, read(before).shutdown_at)
    assert (undone.state(NOW), next_work(undone), undone.kept_until) == ("running", Work.THAW, None)

    timed = read(after(due(running(pauseMode="files", **claim)), patches.failed_save_patch, FULL, NOW))
    assert (timed.state(NOW), next_work(timed), must_free_pod(timed)) == ("paused", Work.SAVE, False)
    assert FULL.message in timed.summary(NOW).message


def test_g12_a_pause_that_follows_a_resume_at_once_saves_anew():
    resumed = after(pausing(running()), patches.resume_request_patch, OPEN, ResumeRequest(sandbox="a"), NOW)
    assert (read(resumed).state(NOW), next_work(read(resumed))) == ("running", Work.THAW)
    assert next_work(read(merged(resumed, {"spec": {"paused": True}}))) is Work.BEGIN


def test_a_sandbox_that_cannot_be_thawed_is_paused_again_and_its_save_goes_on():
    resumed = after(pausing(running()), patches.resume_request_patch, OPEN, ResumeRequest(sandbox="a"), NOW)
    stuck = read(after(resumed, patches.failed_thaw_patch, "not signed"))
    assert (stuck.state(NOW), next_work(stuck), "not signed" in stuck.explanation) == (
        "paused",
        Work.SAVE,
        True,
    )


def test_a_scheduled_pause_has_the_mode_that_it_was_given():
    assert read(due(pausing(running(), mode="files", after_seconds=60))).pause.mode == "files"


def test_a_retention_follows_the_run_and_stops_at_the_owners_limit():
    obj = running(pauseOnExpiry=True, lifetimeSeconds=100, pausedRetentionSeconds=3600)
    assert [read(each).shutdown_at - NOW for each in (obj, pausing(obj))] == [3700, 3600]
    limited = OwnerPolicy(max_lifetime_seconds=5000)
    retained = [after(pausing(obj), patches.retain_patch, limited, seconds, NOW) for seconds in (60, 9999)]
    assert [read(each).shutdown_at - NOW for each in retained] == [60, 5000]

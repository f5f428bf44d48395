"""The decisions about what a pause keeps."""

import pytest

from sandfleet.claimer.model import pause as patches
from sandfleet.claimer.model.pause import Work, next_work
from sandfleet.claimer.model.pause_requests import pause_request_patch, resume_request_patch, retain_patch
from sandfleet.claimer.model.policy import OwnerPolicy
from sandfleet.claimer.operations.pause_driver import check_container
from sandfleet.envd.caller import AgentUnavailable, ContainerRestarted
from sandfleet.envd.identity import Identity
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.requests import PauseRequest, ResumeRequest
from sandfleet.pod_keeper.pauses import must_free_pod
from sandfleet.resources.sandboxes.pauses import PauseStep, SavedState, annotating, most_kept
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
    return after(obj, pause_request_patch, OPEN, PauseRequest(sandbox="a", **fields), "first", NOW)


def due(obj):
    paused = merged(obj, {"spec": {"paused": True, "pauseTime": None}})
    return after(paused, patches.begin_patch, OPEN, "first", NOW)


def resuming(obj):
    return after(obj, resume_request_patch, OPEN, ResumeRequest(sandbox="a"), NOW)


def saved(obj):
    sandbox = read(obj)
    state = SavedState(name=sandbox.pause.checkpoint_name, uid="uid", at=NOW, images=sandbox.images)
    return merged(obj, annotating(sandbox.pause.annotation(step=PauseStep.KEPT), state.annotation()))


def with_pod(obj, ready, restarts):
    condition = {"type": "Ready", "status": str(ready)}
    return merged(obj, {"status": {"conditions": [condition], "podInfo": {"restarts": restarts}}})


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
    resumed = resuming(pausing(running()))
    assert (read(resumed).state(NOW), next_work(read(resumed))) == ("running", Work.THAW)
    assert next_work(read(merged(resumed, {"spec": {"paused": True}}))) is Work.BEGIN


def test_a_sandbox_that_cannot_be_thawed_is_paused_again_and_its_save_goes_on():
    resumed = resuming(pausing(running()))
    stuck = read(after(resumed, patches.failed_thaw_patch, "not signed"))
    assert (stuck.state(NOW), next_work(stuck), "not signed" in stuck.explanation) == (
        "paused",
        Work.SAVE,
        True,
    )


def test_a_scheduled_pause_has_the_mode_that_it_was_given_and_no_other_pause_does():
    scheduled = pausing(merged(running(), VOLUMES), mode="files", after_seconds=60)
    assert read(due(scheduled)).pause.mode == "files"
    others = pausing(scheduled), due(resuming(scheduled)), due(resuming(due(scheduled)))
    assert [read(each).pause.mode for each in others] == ["memory"] * 3


@pytest.mark.parametrize(
    ("lifetime", "took", "expires"), [(10, 20, 30), (100, 20, 100), (100, 300, 360), (10, 0, 10)]
)
def test_g12_a_pause_that_fails_after_the_end_of_the_lifetime_leaves_time_to_act(lifetime, took, expires):
    undone = read(
        after(pausing(running(lifetimeSeconds=lifetime)), patches.failed_save_patch, FULL, NOW + took)
    )
    assert undone.shutdown_at - NOW == expires
    assert FULL.message in undone.summary(NOW).message


@pytest.mark.parametrize(
    ("then", "lost"), [(lambda obj: obj, "memory"), (pausing, "changes"), (due, "changes")]
)
def test_g12_a_container_that_a_reboot_has_emptied_is_neither_thawed_nor_saved(then, lost):
    resumed, fresh = resuming(saved(pausing(running()))), Identity("pod", "boot", initialised=False)
    resumed = merged(resumed, annotating(read(resumed).pause.annotation(id="earlier")))
    resumed = merged(resumed, annotating(read(resumed).saved.annotation(name="pause-earlier-0")))
    with pytest.raises(AgentUnavailable):
        check_container(read(then(with_pod(resumed, False, 0))), fresh)
    check_container(read(then(with_pod(resumed, True, 0))), fresh)  # The agent alone has restarted.

    rebooted = then(with_pod(resumed, True, 1))
    with pytest.raises(ContainerRestarted):
        check_container(read(rebooted), fresh)
    kept = read(after(rebooted, patches.restarted_patch, "second", NOW))
    assert (kept.awaits_restore, kept.saved, kept.loss.what) == (True, read(resumed).saved, lost)


def test_a_retention_follows_the_run_and_stops_at_the_owners_limit():
    obj = running(pauseOnExpiry=True, lifetimeSeconds=100, pausedRetentionSeconds=3600)
    assert [read(each).shutdown_at - NOW for each in (obj, pausing(obj))] == [3700, 3600]
    limited = OwnerPolicy(max_lifetime_seconds=5000)
    retained = [after(pausing(obj), retain_patch, limited, seconds, NOW) for seconds in (60, 9999)]
    assert [read(each).shutdown_at - NOW for each in retained] == [60, 5000]

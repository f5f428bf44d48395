import pytest

from sandfleet.messages.base import format_time
from sandfleet.pod_keeper.images import Applied, image_patch
from sandfleet.pod_keeper.pods import Pod
from sandfleet.pod_keeper.status import KeptSandbox, observe, status_patch
from tests.support.objects import NOW, sandbox_object
from tests.unit.test_terms import merged

READY = {"phase": "Running", "podIP": "127.0.0.9", "conditions": [{"type": "Ready", "status": "True"}]}


def container(**state):
    return {"containerStatuses": [{"name": "main", "state": state}]}


def patch_for(pod_status, sandbox_status=None, now=NOW):
    sandbox = KeptSandbox.read(
        "hub", sandbox_object("a") | {"status": sandbox_status or {"phase": "Pending"}}
    )
    spec = {"nodeName": "n", "containers": [{"name": "main"}]}
    pod = {"metadata": {"name": "a", "uid": "pod", "resourceVersion": "1"}, "spec": spec}
    return status_patch(sandbox, observe(sandbox, Pod.read("hub", pod | {"status": pod_status})), now)


@pytest.mark.parametrize(
    ("pod_status", "phase", "reason", "message"),
    [
        (READY, "Running", "PodReady", None),
        ({"phase": "Running"}, "Running", "PodNotReady", None),
        (
            container(waiting={"reason": "ErrImagePull", "message": "no"}),
            "Pending",
            "StartContainerFailed",
            "container main: ErrImagePull: no",
        ),
        (
            {"conditions": [{"type": "PodScheduled", "status": "False", "message": "full"}]},
            "Pending",
            "Unschedulable",
            "full",
        ),
        ({"phase": "Succeeded"}, "Succeeded", "Exited", "its containers exited"),
        (
            {"phase": "Failed"} | container(terminated={"reason": "OOMKilled", "exitCode": 137}),
            "Failed",
            "OOMKilled",
            "container main exited with code 137 (OOMKilled)",
        ),
    ],
)
def test_a_sandbox_says_what_its_pod_says(pod_status, phase, reason, message):
    patch = patch_for(pod_status)
    assert (patch["phase"], patch["conditions"][0]["reason"], patch["message"]) == (phase, reason, message)


def test_a_routine_start_and_an_unchanged_status_cost_no_write():
    assert patch_for(container(waiting={"reason": "ContainerCreating"})) is None
    written = merged({}, patch_for(READY))
    assert patch_for(READY, written, now=NOW + 60) is None


def test_another_pod_of_the_same_name_means_that_the_first_is_lost():
    assert patch_for(READY, {"phase": "Running", "podInfo": {"podUID": "earlier"}})["phase"] == "Failed"


def test_a_restart_counts_only_once_the_pod_is_the_sandboxs():
    def status_after(times, status):
        ended = {"terminated": {"finishedAt": format_time(NOW + times)}}
        restarted = {"containerStatuses": [{"name": "main", "restartCount": times, "lastState": ended}]}
        return merged(status, patch_for(READY | restarted, status) or {})

    taken_warm = status_after(1, status_after(1, {"phase": "Resuming"}))
    assert "restartedAt" not in taken_warm["podInfo"]
    assert status_after(2, status_after(2, taken_warm))["podInfo"]["restartedAt"] == format_time(NOW + 2)


def changed(applied, container_id, image):
    patch = image_patch(applied, {"main": container_id}, {"main": image})
    assert patch["spec"]["containers"] == [{"name": "main", "image": image}]
    return Applied.read(patch)


def test_an_image_change_is_complete_when_another_container_runs():
    applied = changed(Applied(images={"main": "a:1"}), "first", "a:2")
    assert [applied.is_under_way({"main": id_}) for id_ in ("first", "second")] == [True, False]


def test_going_back_waits_for_a_restart_only_if_the_container_was_replaced():
    to_bad = changed(Applied(images={"main": "a:1"}), "first", "bad")
    assert not changed(to_bad, "first", "a:1").is_under_way({"main": "first"})
    assert changed(to_bad, "second", "a:1").is_under_way({"main": "second"})
    assert changed(to_bad, "first", "a:3").is_under_way({"main": "first"})


def test_images_go_by_the_containers_names_and_not_their_order():
    applied = Applied(images={"main": "a:1", "side": "b:1"})
    assert applied.in_place_of({"side": "b:1", "main": "a:2", "new": "c:1"}) == ["b:1", "a:1", "c:1"]
    assert image_patch(applied, {}, {"side": "b:1", "main": "a:2"})["spec"]["containers"] == [
        {"name": "main", "image": "a:2"}
    ]


def test_the_end_has_its_own_time_also_after_a_spell_of_not_being_ready():
    unready = {field: value for field, value in patch_for({"phase": "Running"}).items() if value is not None}
    [ready] = patch_for({"phase": "Succeeded"}, unready, now=NOW + 60)["conditions"]
    assert ready["lastTransitionTime"] == format_time(NOW + 60)


CRASH = {"terminated": {"exitCode": 2, "reason": "Error", "message": "noise\n" * 300 + "\x1b[2Jno key\r\n\n"}}


@pytest.mark.parametrize(
    "states",
    [
        {"state": CRASH},
        {"state": {"waiting": {"reason": "CrashLoopBackOff", "message": "back-off"}}, "lastState": CRASH},
        {"state": {"running": {}}, "ready": False, "lastState": CRASH},
    ],
)
def test_the_end_of_a_crashed_containers_output_shows_as_one_line_of_plain_text(states):
    message = patch_for({"phase": "Running", "containerStatuses": [{"name": "main"} | states]})["message"]
    assert "exited with code 2" in message
    assert message.endswith("noise | [2Jno key")
    assert (message.isprintable(), len(message) < 700) == (True, True)

"""Which warm sandbox may give its Pod to one that resumes."""

from dataclasses import replace

import pytest

from sandfleet.pod_keeper.donors import can_donate, needed_revision
from sandfleet.pod_keeper.pods import Pod, pod_for
from sandfleet.pod_keeper.status import KeptSandbox
from sandfleet.pool_scaler.trust import Trust
from sandfleet.resources.sandboxes.pauses import Pause, SavedState
from sandfleet.resources.sandboxes.templates import template_of
from tests.support.objects import NOW, sandbox_object
from tests.support.world import pod_template

SPEC = {"template": pod_template(), "agent": {}}
PAUSE = Pause(id="a", mode="files", step="kept", at=NOW)
SAVED = SavedState(name="a", uid="a", at=NOW, images=("example:1",), digest="sha256:1")


def kept(name, spec):
    obj = sandbox_object(name, revision=template_of(SPEC, None).revision) | {"spec": spec}
    return replace(KeptSandbox.read("hub", obj), pod_uid="pod")


def qualifies(spec=SPEC, donor=None, pod=None, **resuming):
    warm = kept("warm", SPEC)
    obj = pod_for(warm, template_of(SPEC, None))
    obj["metadata"] |= {"uid": "pod", "resourceVersion": "1"}
    obj["status"] = {"containerStatuses": [{"name": "main", "imageID": "mirror/example@sha256:1"}]}
    its_pod = replace(Pod.read("hub", obj), **{"ready": True} | (pod or {}))
    sandbox = replace(kept("resuming", spec), **{"pause": PAUSE, "saved": SAVED} | resuming)
    return can_donate(replace(warm, **donor or {}), its_pod, sandbox, needed_revision(spec), NOW)


@pytest.mark.parametrize(
    "difference",
    [
        {"spec": SPEC | {"template": pod_template(image="example:2")}},
        {"spec": SPEC | {"template": pod_template(workingDir="/")}},
        {"spec": {"template": SPEC["template"]}},
        {"donor": {"locked": True}},
        {"donor": {"warm_pool_id": None}},
        {"donor": {"ready": False}},
        {"donor": {"shutdown_at": NOW + 60}},
        {"pod": {"ready": False}},
        {"pod": {"deleting": True}},
        {"pod": {"uid": "another"}},
        {"pod": {"digests": ("sha256:2",)}},
        {"pause": PAUSE.model_copy(update={"needs_exact_image": True})},
    ],
)
def test_only_unused_stock_with_an_equivalent_ready_pod_qualifies(difference):
    assert qualifies() and not qualifies(**difference)


def test_a_template_with_volumes_or_that_reads_its_pods_identity_takes_no_donor():
    def reading(path):
        return {"template": pod_template(env=[{"name": "A", "valueFrom": {"fieldRef": {"fieldPath": path}}}])}

    assert needed_revision(reading("metadata.namespace"))
    assert not needed_revision(reading("metadata.name"))
    assert not needed_revision(reading("metadata.labels['sandfleet.io/sandbox-id']"))
    assert not needed_revision(SPEC | {"volumeClaimTemplates": [{"metadata": {"name": "a"}, "spec": {}}]})


def test_a_trial_that_a_resume_takes_still_counts_for_its_revision():
    trial = replace(kept("trial", SPEC), ready_changed_at=NOW - 11)
    trust = Trust(trial.revision, 10)
    trust.note_change(trial, replace(trial, warm_pool_id=None), NOW)
    assert trust.holds

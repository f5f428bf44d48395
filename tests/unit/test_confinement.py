"""Which edits of a template rule out refills from the one before."""

import pytest

from sandfleet.resources.sandboxes.confinement import changes_confinement


def pod(container=None, **spec):
    return {"spec": {"containers": [{"name": "main", "image": "example:1", **(container or {})}], **spec}}


def mounting(**mode):
    return pod({"volumeMounts": [{"name": "data", "mountPath": "/data", **mode}]})


CHANGES = {
    "a value": [pod({"securityContext": {"runAsNonRoot": value}}) for value in (False, True)],
    "a nested value": [pod({"securityContext": {"capabilities": {"drop": it}}}) for it in ([], ["ALL"])],
    "another runtime class": [pod(runtimeClassName=name) for name in ("runc", "gvisor")],
    "a new field": [pod(), pod(hostUsers=False)],
    "a right that is taken out": [pod({"securityContext": {"privileged": True}}), pod()],
    "the node's network": [pod(hostNetwork=True), pod()],
    "the node's files": [pod(volumes=[{"name": "root", "hostPath": {"path": "/"}}]), pod()],
    "another account": [pod(serviceAccountName="admin"), pod()],
    "other nodes": [pod(), pod(nodeSelector={"isolated": "yes"})],
    "a limit": [pod({"resources": {"limits": {"memory": size}}}) for size in ("2Gi", "1Gi")],
    "an init container": [pod(), pod(initContainers=[{"name": "a", "securityContext": {"runAsUser": 1}}])],
    "a read-only mount": [mounting(), mounting(readOnly=True)],
}


@pytest.mark.parametrize(("old", "new"), CHANGES.values(), ids=CHANGES)
def test_any_change_to_a_confining_field_counts(old, new):
    assert changes_confinement(new, old)
    assert not changes_confinement(new, new)


@pytest.mark.parametrize(
    "new",
    [
        pod({"image": "example:2", "command": ["false"], "resources": {"requests": {"cpu": "99"}}}),
        pod({"securityContext": {}}, runtimeClassName=None),
        mounting(readOnly=True),
        {"spec": {"containers": [1, {"name": [], "resources": 2, "volumeMounts": 3}], "volumes": "x"}},
        {"spec": None},
    ],
)
def test_other_edits_do_not_count_even_if_they_are_invalid(new):
    assert not changes_confinement(new, pod())

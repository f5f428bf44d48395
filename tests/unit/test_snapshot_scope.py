"""What the pod keeper tells an agent about the files and processes that are its sandbox's."""

import json

import pytest

from sandfleet.pod_keeper.agent import _snapshot_scope

SOURCES = {
    "scratch": {"emptyDir": {}},
    "bare": {},
    "ephemeral": {"ephemeral": {}},
    "secret": {"secret": {}},
    "token": {"projected": {}},
    "shared": {"persistentVolumeClaim": {}},
    "node": {"hostPath": {}},
    "driver": {"csi": {}},
}


def test_only_writable_volumes_that_end_with_the_pod_count_as_its_files():
    mounts = [{"name": name, "mountPath": f"/{name}/"} for name in SOURCES]
    mounts.append({"name": "scratch", "mountPath": "/view", "readOnly": True})
    volumes = [{"name": name, **source} for name, source in SOURCES.items()]
    scope = json.loads(_snapshot_scope({"volumeMounts": mounts}, {"volumes": volumes}))
    assert list(scope["scratch"]) == ["/scratch", "/bare", "/ephemeral"]
    assert scope["processes"] == "all"


@pytest.mark.parametrize("field", ["hostPID", "shareProcessNamespace"])
def test_processes_of_other_containers_are_not_the_sandboxes(field):
    assert json.loads(_snapshot_scope({}, {field: True}))["processes"] == "container"

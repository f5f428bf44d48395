"""The pure decisions that keep offloading from losing, leaking or loosening anything."""

import ipaddress
from types import SimpleNamespace

import pytest

from sandfleet.kube import HUB
from sandfleet.pod_keeper.network import policy_spec
from sandfleet.pod_keeper.settings import NetworkSettings
from sandfleet.reflector.kinds.pod import pod_spec
from sandfleet.reflector.kinds.pod.kind import Pods
from sandfleet.reflector.model.offloading_status import MirrorState, status_of
from sandfleet.resources.fleet.members import PODS_FINALIZER, SANDBOXES_FINALIZER, Member
from sandfleet.resources.fleet.offloading import Offloading
from sandfleet.resources.names import OFFLOADINGS
from sandfleet.resources.registration.request import Request, sandboxes_label
from sandfleet.resources.sandboxes.confinement import lost_fields
from sandfleet.watcher.watches import Watches

IDENTITY = {"uid": "uid-1", "resourceVersion": "1"}
DELETED = {"deletionTimestamp": "2026-01-01T00:00:00Z"}
IN_EUROPE = {
    "nodeSelectorTerms": [{"matchExpressions": [{"key": "region", "operator": "In", "values": ["eu"]}]}]
}


def member(**metadata):
    usual = {"name": "edge", "labels": {"region": "eu"}, "annotations": {"sandfleet.io/open-to": "*"}}
    return Member.read("hub", {"metadata": IDENTITY | usual | metadata})


def offloading(namespace="shop", **metadata):
    ready = {"type": "Ready", "status": "True", "reason": "NamespaceCreated", "lastTransitionTime": "then"}
    obj = {
        "metadata": IDENTITY | {"namespace": namespace, "name": "offloading"} | metadata,
        "spec": {"clusterSelector": IN_EUROPE},
        "status": {"remoteNamespacesConditions": {"edge": [ready]}},
    }
    return Offloading.read("hub", obj, system_namespace="ours")


def reasons(found, edge, **seen):
    status = status_of(
        found,
        [edge],
        lambda _: MirrorState(**{"is_ours": True} | seen),
        "remote",
        0,
        is_scheduling_enabled=True,
    )
    return [each["reason"] for each in status["remoteNamespacesConditions"]["edge"]]


@pytest.mark.parametrize(
    ("edit", "why"),
    [
        ({"labels": {"regoin": "eu"}}, "ClusterNotSelected"),
        ({"annotations": {"sandfleet.io/open-to": "shpo"}}, "ClusterNotOpen"),
        ({"annotations": {}}, "ClusterNotOpen"),
    ],
)
def test_an_edit_of_a_member_keeps_its_mirror_until_that_is_asked_for(edit, why):
    edge = member(**edit)
    assert reasons(offloading(), edge) == [why, "Kept"]
    assert reasons(offloading(), edge, is_ours=False, is_current=False) == [why, "Kept"]
    for named, outcome in (("other, edge", "Terminating"), ("other", "Kept")):
        assert reasons(offloading(annotations={"sandfleet.io/delete-mirrors": named}), edge) == [why, outcome]
    assert reasons(offloading(**DELETED), edge) == ["Terminating", "Terminating"]


@pytest.mark.parametrize("namespace", ["ours", "sandfleet-system", "kube-public", "openshift-config"])
def test_a_system_namespace_wants_no_member(namespace):
    assert reasons(offloading(namespace), member()) == ["SystemNamespace", "Kept"]
    assert offloading("kubernetes-fans").wants(member())


@pytest.mark.parametrize("edit", [DELETED, {"labels": {}}])
def test_a_member_with_claimed_sandboxes_is_served_and_takes_no_more(edit):
    hosting = {"labels": {"sandfleet.io/sandboxes": "true"}}
    assert member(**hosting).due_finalizers == [SANDBOXES_FINALIZER, PODS_FINALIZER]
    edge = member(**hosting | edit, finalizers=[SANDBOXES_FINALIZER])
    assert (edge.deleting, edge.has_sandboxes, edge.takes_pools) == (False, True, False)
    assert SANDBOXES_FINALIZER not in edge.due_finalizers


def test_a_copy_has_every_field_that_confines_and_a_dropped_one_is_named():
    mount = {"name": "data", "mountPath": "/data", "readOnly": True, "recursiveReadOnly": "Enabled"}
    asked = {
        "runtimeClassName": "gvisor",
        "hostUsers": False,
        "securityContext": {"supplementalGroupsPolicy": "Strict"},
        "resources": {"limits": {"memory": "1Gi"}},
        "containers": [{"name": "main", "volumeMounts": [mount]}],
    }
    pod = {"metadata": {"name": "web"}, "spec": asked}
    assert lost_fields(asked, pod_spec.spec_for(pod, {}, "hub-1", None)) == []
    assert lost_fields(asked, {"runtimeClassName": "runc", "containers": [{"name": "main"}]}) == [
        "spec.runtimeClassName",
        "spec.hostUsers",
        "spec.securityContext.supplementalGroupsPolicy",
        "spec.resources.limits.memory",
        "recursiveReadOnly of /data in main",
    ]


def test_a_pod_uses_the_secrets_that_it_names_and_not_the_namesake_of_its_token():
    token = {"serviceAccountToken": {"path": "token"}}
    spec = {
        "imagePullSecrets": [{"name": "pull"}],
        "initContainers": [{"name": "init", "envFrom": [{"secretRef": {"name": "all"}}]}],
        "containers": [
            {"name": "main", "env": [{"name": "A", "valueFrom": {"secretKeyRef": {"name": "one"}}}]}
        ],
        "volumes": [
            {"name": "a", "secret": {"secretName": "files"}},
            {"name": "b", "projected": {"sources": [token, {"secret": {"name": "projected"}}]}},
            {"name": "c", "csi": {"nodePublishSecretRef": {"name": "csi"}}},
            {"name": "d", "azureFile": {"secretName": "share"}},
        ],
    }
    pod = {"metadata": {"name": "web"}, "spec": spec}
    copy = pod | {"spec": pod_spec.spec_for(pod, {}, "hub-1", ("hub.example", 443))}
    used = {need.name for need in Pods().references_of(copy)}
    assert used == {"pull", "all", "one", "files", "projected", "csi", "share"}


def test_a_members_policy_admits_nobody_but_the_hubs_ranges():
    closed = policy_spec(NetworkSettings(), "edge", [])
    assert ("Ingress" in closed["policyTypes"], "ingress" in closed) == (True, False)
    opened = policy_spec(NetworkSettings(), "edge", [], hub_ranges=[ipaddress.ip_network("2001:db8::1")])
    assert opened["ingress"] == [{"from": [{"ipBlock": {"cidr": "2001:db8::1/128"}}]}]


@pytest.mark.parametrize(("finalizers", "label"), [([SANDBOXES_FINALIZER], "false"), ([], None)])
def test_adding_a_member_again_keeps_the_rights_that_its_last_sandboxes_need(finalizers, label):
    unlabelled = {"metadata": {"finalizers": finalizers}}
    assert sandboxes_label(Request(context="edge"), unlabelled) == label


@pytest.mark.parametrize(
    ("offloaded", "watched"), [({"shop", "ours", "kube-public", "openshift-etcd"}, {"shop"}), (None, None)]
)
def test_the_secrets_of_a_refused_namespace_are_not_watched(offloaded, watched):
    settings = SimpleNamespace(also_watch="", system_namespace="ours")
    watches = Watches(None, settings, lambda: True, HUB, None, None)
    watches._publishers[OFFLOADINGS] = (SimpleNamespace(occupied_namespaces=lambda: offloaded), None)
    assert watches._offloaded_namespaces() == watched

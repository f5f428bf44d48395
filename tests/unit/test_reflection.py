"""The reflector's pure decisions."""

from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandfleet.kube import Key
from sandfleet.messages.labels import is_subdomain
from sandfleet.reflector.copying.errors import without_secret_values
from sandfleet.reflector.fields import differing
from sandfleet.reflector.kinds.pod import pod_spec, pod_status
from sandfleet.reflector.model import pod_security
from sandfleet.reflector.model.capacity import RealNode, Usage, capacity_of
from sandfleet.reflector.model.member_options import MemberOptions
from sandfleet.reflector.model.node_status import status_fields
from sandfleet.reflector.policy import Policy
from sandfleet.resources.fleet.members import Member, parse_open_to
from sandfleet.resources.fleet.offloading import matches_node_selector, with_suffix
from sandfleet.resources.fleet.origin import Origin, marked, origin_of
from sandfleet.resources.quantities import quantity, thousandths
from sandfleet.runtime.round_robin import RoundRobin
from tests.support.clusters import b64

ORIGIN = Origin("edge", "configmap", "team", "it", "uid-1")
IDENTITY = {"name": "it", "uid": "uid-1", "resourceVersion": "1", "creationTimestamp": "2026-01-01T00:00:00Z"}
quick = settings(derandomize=True, max_examples=100, deadline=None)


def with_metadata(fields):
    return {"metadata": {part: fields[f"metadata/{part}"] for part in ("labels", "annotations")}}


def pod(status=None, annotations=None, labels=None, **spec):
    metadata = IDENTITY | {"annotations": annotations or {}, "labels": labels or {}}
    spec = {"containers": [{"name": "main", "image": "example:1"}]} | spec
    return {"metadata": metadata, "spec": spec, "status": status or {"phase": "Pending"}}


def test_a_copy_is_ours_only_with_both_labels_and_the_annotation():
    copy = with_metadata(marked(ORIGIN, "hub-1", {}, {}, None))
    assert origin_of("edge", copy, "hub-1") == ORIGIN
    assert origin_of("edge", copy, "hub-2") is None
    assert origin_of("other", copy, "hub-1") is None
    assert origin_of("edge", {"metadata": {"labels": copy["metadata"]["labels"]}}, "hub-1") is None


entries = st.dictionaries(st.sampled_from(["a", "b", "x.io/c", "sandfleet.io/source"]), st.sampled_from("12"))


@quick
@given(entries, entries)
def test_metadata_follows_its_source_keeps_the_members_keys_and_then_rests(before, after):
    copy = with_metadata(marked(ORIGIN, "hub-1", before, before, None))
    for part in copy["metadata"].values():
        part["theirs"] = "1"
    copy = with_metadata(marked(ORIGIN, "hub-1", after, after, copy))
    fresh = with_metadata(marked(ORIGIN, "hub-1", after, after, None))
    assert copy["metadata"] == {name: part | {"theirs": "1"} for name, part in fresh["metadata"].items()}
    assert origin_of("edge", copy, "hub-1") == ORIGIN
    assert differing(copy, marked(ORIGIN, "hub-1", after, after, copy)) == {}


@quick
@given(st.from_regex(r"[a-z]([a-z-]{0,60}[a-z])?", fullmatch=True))
def test_a_name_with_a_suffix_is_valid_and_stays_apart_from_its_neighbour(name):
    first, second = (with_suffix(name + end, "-hub-123456", 63) for end in "12")
    assert first != second
    assert len(first) <= 63 and is_subdomain(first)


@pytest.mark.parametrize(
    ("operator", "values", "matching"),
    [
        ("In", ["5"], ["5"]),
        ("NotIn", ["5"], [None, "x", "10"]),
        ("Exists", None, ["x", "5", "10"]),
        ("DoesNotExist", None, [None]),
        ("Gt", ["5"], ["10"]),
        ("Lt", ["10"], ["5"]),
    ],
)
def test_node_selector_operators(operator, values, matching):
    terms = [{}, {"matchExpressions": [{"key": "size", "operator": operator, "values": values}]}]
    sizes = (None, "x", "5", "10")
    assert [s for s in sizes if matches_node_selector(terms, "n", {"size": s} if s else {})] == matching


def test_settings_as_people_type_them():
    assert {Policy(text) for text in ("AllowList", "allow-list", "allowlist", "ALLOW_LIST")} == {
        Policy.ALLOW_LIST
    }
    assert parse_open_to(" team-*,\nweb , -") == ("team-*", "web")
    with pytest.raises(ValueError, match="'Team' must be a namespace"):
        parse_open_to("Team")

    def placement(text):
        metadata = IDENTITY | {"annotations": {"sandfleet.io/pod-placement": text}}
        return MemberOptions.of(Member.read("hub", {"metadata": metadata}))

    assert placement("nodeSelector: {a: b}").pods == placement('{"nodeSelector": {"a": "b"}}').pods != {}
    assert "nodeSelecter: Extra inputs" in placement("nodeSelecter: {}").problem
    assert "neither JSON nor YAML" in placement("{").problem
    mistyped = IDENTITY | {"annotations": {"sandfleet.io/pod-security": "basline"}}
    strict = MemberOptions.of(Member.read("hub", {"metadata": mistyped}))
    assert (strict.pod_security, "must be one of" in strict.problem) == ("restricted", True)


def enforcing(text):
    """From such as `baseline:v1.30`."""
    keys = (f"{pod_security.PREFIX}enforce", f"{pod_security.PREFIX}enforce-version")
    return {key: value for key, value in zip(keys, text.split(":"), strict=False) if value}


@pytest.mark.parametrize(
    ("members_own", "hubs", "floor", "result"),
    [
        ("", "baseline:v1.30", None, "baseline:v1.30"),
        ("", "", None, "baseline"),
        ("", "privileged:v1.0", None, "baseline"),
        ("", "privileged:v1.0", "privileged", ""),
        ("", "baseline:v1.0", "restricted", "restricted:latest"),
        ("privileged", "baseline", None, "baseline"),
        ("restricted", "baseline", None, "restricted"),
        ("restricted:v1.30", "privileged", None, "restricted:v1.30"),
        ("baseline", "restricted:v1.0", None, "restricted:latest"),
        ("baseline:v1.30", "baseline:v1.9", None, "baseline:v1.30"),
        (":v1.30", "baseline:v1.9", None, "baseline:v1.30"),
    ],
)
def test_pod_security_only_tightens_rests_and_gives_the_members_own_back(members_own, hubs, floor, result):
    def patched(metadata, *demands):
        patch = pod_security.changes(metadata, *demands)
        merged = {part: entries | patch.get(part, {}) for part, entries in metadata.items()}
        return {part: {k: v for k, v in entries.items() if v} for part, entries in merged.items()}

    before = {"labels": enforcing(members_own), "annotations": {}}
    after = patched(before, enforcing(hubs), floor)
    assert after["labels"] == enforcing(result)
    assert pod_security.changes(after, enforcing(hubs), floor) == {}
    assert patched(after, {}, "privileged") == before


@pytest.mark.parametrize(
    ("text", "amount"),
    [
        ("500m", 500),
        ("2", 2000),
        ("1.5Ki", 1_536_000),
        ("1e3", 10**6),
        ("1E", 10**21),
        ("100n", 1),
        ("1M", 10**9),
    ],
)
def test_quantities(text, amount):
    assert thousandths(text) == thousandths(quantity(amount)) == amount


def test_room_counts_usable_nodes_less_the_members_own_pods():
    def node(name, ready="True", **spec):
        status = {
            "allocatable": {"cpu": "4", "pods": "10"},
            "conditions": [{"type": "Ready", "status": ready}],
        }
        return RealNode.read("edge", {"metadata": IDENTITY | {"name": name}, "spec": spec, "status": status})

    def asking(cpu, **more):
        return {"resources": {"requests": {"cpu": cpu}}, **more}

    taint = {"key": "gpu", "effect": "NoSchedule"}
    nodes = [node("a"), node("b", "False"), node("c", unschedulable=True), node("d", taints=[taint])]
    init = [asking("500m", restartPolicy="Always"), asking("2")]
    pods = [
        pod(nodeName="a", containers=[asking("1")], initContainers=init),
        pod({"phase": "Succeeded"}, nodeName="a", containers=[asking("1")]),
        pod(nodeName="b", containers=[asking("1")]),
    ]
    usage = [Usage.read("hub-1", "edge", each) for each in pods]
    assert capacity_of(nodes, usage, {}).allocatable == Counter(cpu=1500, pods=9000)
    tolerant = {"tolerations": [{"key": "gpu", "operator": "Exists"}]}
    assert capacity_of(nodes, usage, tolerant).capacity == Counter(cpu=8000, pods=20_000)

    fields = status_fields({}, capacity_of([], [], {}), None, 0)
    assert fields["status/conditions"][0]["reason"] == "NoCapacity"
    status = {path.removeprefix("status/"): value for path, value in fields.items()}
    assert differing({"status": status}, status_fields(status, capacity_of([], [], {}), None, 99)) == {}


def test_a_copys_spec_leaves_the_hubs_scheduling_behind():
    source = pod(
        annotations={"liqo.io/anti-affinity-preset": "hard", "liqo.io/anti-affinity-labels": "app|none"},
        labels={"app": "web", "other": "1"},
        nodeName="virtual-edge",
        nodeSelector={"hub": "only"},
        priority=5,
        serviceAccountName="robot",
        hostPID=True,
        tolerations=[{"key": "virtual-node.liqo.io/not-allowed"}, {"key": "gpu"}],
        volumes=[
            {"name": "scratch", "ephemeral": {}},
            {"name": "ca", "configMap": {"name": "kube-root-ca.crt"}},
        ],
    )
    spec = pod_spec.spec_for(source, {"nodeSelector": {"pool": "guests"}}, "abcdef", None)
    assert not spec.keys() & {"nodeName", "priority", "serviceAccountName", "hostPID"}
    assert (spec["nodeSelector"], spec["tolerations"]) == ({"pool": "guests"}, [{"key": "gpu"}])
    assert spec["volumes"] == [
        {"name": "scratch", "persistentVolumeClaim": {"claimName": "it-scratch"}},
        {"name": "ca", "configMap": {"name": "kube-root-ca.crt.abcde"}},
    ]
    [term] = spec["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    assert term["labelSelector"] == {"matchLabels": {"app": "web"}}
    assert source["spec"]["volumes"][1]["configMap"]["name"] == "kube-root-ca.crt"


def test_a_pod_outlasts_an_outage_unless_it_asks_to_be_evicted():
    bounded = [{"key": "node.kubernetes.io/not-ready", "effect": "NoExecute", "tolerationSeconds": 30}]
    tolerations = pod_spec.outlasting_tolerations(pod(tolerations=bounded))
    assert [(each["key"], each.get("tolerationSeconds")) for each in tolerations] == [
        (taint, None) for taint in pod_spec.OUTAGE_TAINTS
    ]
    assert pod_spec.outlasting_tolerations(pod(tolerations=tolerations)) == tolerations
    evicted = pod(tolerations=bounded, annotations={"sandfleet.io/evict-on-outage": "true"})
    assert pod_spec.outlasting_tolerations(evicted) == bounded


def test_status_keeps_the_hubs_own_parts_and_its_restarts_through_a_lost_copy():
    scheduled, ready = ({"type": type_, "status": "True"} for type_ in ("PodScheduled", "Ready"))
    running = {"name": "main", "ready": True, "restartCount": 2}
    old = {"phase": "Running", "qosClass": "BestEffort", "conditions": [scheduled, ready]}
    source = pod(old | {"containerStatuses": [running], "podIP": "192.0.2.1"})
    notes = {pod_status.RESTARTS_ANNOTATION: pod_status.earlier_restarts(source)}

    unplaced = scheduled | {"status": "False", "reason": "Unschedulable"}
    waiting = pod_status.following(source, pod({"phase": "Pending", "conditions": [unplaced]}, notes), 0)
    assert (waiting["phase"], waiting["reason"], waiting["qosClass"]) == (
        "Running",
        "Unschedulable",
        "BestEffort",
    )
    assert [each["status"] for each in waiting["conditions"]] == ["True", "False"]
    assert "podIP" not in waiting

    reported = [running | {"restartCount": 1}, running | {"name": "injected"}]
    copy = pod({"phase": "Running", "conditions": [ready], "containerStatuses": reported}, notes)
    status = pod_status.following(source | {"status": waiting}, copy, 0)
    assert (status["containerStatuses"], "reason" in status) == ([running | {"restartCount": 4}], False)
    assert pod_status.following(source | {"status": status}, copy, 99) == status


def test_g8_a_refusal_that_quotes_a_secret_is_cut_short():
    fields = {"data": {"key": b64("swordfish-and-more"), "empty": ""}}
    for quoted in ("swordfish-and-more", "swordfish-", b64("swordfish-and-more")):
        assert without_secret_values(f"denied: {quoted}", fields) == "denied: [the rest may quote the Secret]"
    assert without_secret_values("exceeded quota", fields) == "exceeded quota"


def test_namespaces_take_turns_in_a_queue():
    queue = RoundRobin(lambda key: key.namespace)
    for namespace, name in ("a1", "a2", "a1", "a3", "b1", "c1", "b2"):
        queue.add(Key("hub", namespace, name))
    assert ["".join(queue.take()[1:]) for _ in range(len(queue))] == ["a1", "b1", "c1", "a2", "b2", "a3"]

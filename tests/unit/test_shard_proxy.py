import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from sandfleet.kube import Resource
from sandfleet.kube.refusals import Refusal
from sandfleet.kube.resource import CONFIG_MAPS, LEASES, NAMESPACES, NODES, PODS
from sandfleet.messages.shards import Limit, Order, RelatedResources, ShardSpec
from sandfleet.resources.sharding.slices import NAMESPACE_LABEL
from sandfleet.runtime.telemetry.health import StartError
from sandfleet.shard_proxy import filtering
from sandfleet.shard_proxy.callers import check_caller
from sandfleet.shard_proxy.calls import Call, read_call, read_query, write_query
from sandfleet.shard_proxy.filtering import ListFilter, Unreadable, WatchFilter
from sandfleet.shard_proxy.locks import LEADER_ANNOTATION, PROTOBUF, Lock
from sandfleet.shard_proxy.narrowing import accepting_json, narrow
from sandfleet.shard_proxy.replica import ProxyReplica
from sandfleet.shard_proxy.service import SERVICE
from sandfleet.shard_proxy.settings import ProxySettings
from sandfleet.shard_proxy.state import StateDirectory
from tests.support.protobuf import lock_in_protobuf

MINE = f"{NAMESPACE_LABEL}=mine"


def spec_of(selector=MINE, shard="one"):
    return ShardSpec(shard=shard, hash=selector, limits=[Limit(selector=selector)], lock="lock")


def is_mine(metadata):
    return metadata.get("namespace") == "mine"


@pytest.mark.parametrize(
    ("request_line", "call"),
    [
        ("GET /api/v1/pods", Call("list", PODS)),
        ("GET //api/v1/%70ods/", Call("list", PODS)),
        ("GET /api/v1/pods?watch=False&watch=1", Call("list", PODS)),
        ("GET /api/v1/pods?watch=0", Call("list", PODS)),
        ("GET /api/v1/pods?watch", Call("watch", PODS)),
        ("GET /api/v1/pods?w%61tch=no", Call("watch", PODS)),
        ("GET /api/v1/watch/pods", Call("watch", PODS)),
        ("GET /api/v1/watch/namespaces/a/pods/b", Call("watch", PODS, "a", "b")),
        ("GET /api/v1/watch/namespaces/a", Call("watch", NAMESPACES, "", "a")),
        ("GET /api/v1/namespaces", Call("list", NAMESPACES)),
        ("GET /api/v1/namespaces/a/status", Call("get", NAMESPACES, "", "a", "status")),
        ("GET /api/v1/namespaces/watch/pods", Call("list", PODS, "watch")),
        ("GET /api/v1/namespaces/a/pods/b?watch=1", Call("get", PODS, "a", "b")),
        ("GET /apis/g/v2/namespaces/a/status", Call("list", Resource("g", "v2", "status"), "a")),
        ("DELETE /api/v1/namespaces/a/pods", Call("deletecollection", PODS, "a")),
        ("POST /api/v1/namespaces/a/pods/b/exec", Call("create", PODS, "a", "b", "exec")),
        ("GET /apis/apps/v1", None),
        ("GET /openapi/v3/apis/apps/v1", None),
    ],
)
def test_a_request_is_read_as_the_api_server_reads_it(request_line, call):
    method, target = request_line.split()
    path, _, query = target.partition("?")
    assert read_call(method, path, read_query(query)) == call


def test_a_path_that_could_mean_two_things_is_refused():
    with pytest.raises(Refusal, match=r"no \. or \.\."):
        read_call("GET", "/api/v1/nodes/%2e%2e/pods", [])


def test_a_query_keeps_its_bytes():
    assert (
        write_query(read_query("continue=a%2Bb%3D&x=%FF%C3%A9&watch"))
        == "continue=a%2Bb%3D&x=%FF%C3%A9&watch="
    )


def test_a_callers_term_adds_to_the_shards_on_the_same_key():
    query = [("labelSelector", "tier=b"), ("limit", "5")]
    narrowing = narrow(spec_of(f"tier=a,{MINE}"), Call("list", PODS), query)
    assert narrowing.query == [("limit", "5"), ("labelSelector", "tier in (a),tier=b")]


def test_what_needs_no_narrowing_is_left_alone():
    only_pods = Limit(resources=[RelatedResources(api_groups=[""], resources=["pods"])], selector=MINE)
    spec = ShardSpec(shard="one", hash="1", limits=[only_pods])
    assert narrow(spec, Call("list", PODS), []).keeps
    assert narrow(spec, Call("list", NODES), []) is None
    assert narrow(spec, Call("list", PODS, "mine"), []) is None
    assert narrow(spec, Call("get", PODS, "theirs", "a"), []) is None


def test_json_is_asked_for_in_each_form_that_the_caller_takes():
    metadata = "as=PartialObjectMetadataList;g=meta.k8s.io;v=v1"
    accepted = [f"{PROTOBUF};{metadata},application/json; {metadata}", "*/*"]
    assert accepting_json(accepted) == f"application/json;{metadata},application/json"
    assert accepting_json([]) == "application/json"


tricky_text = st.text('{}[]"\\,:\né items', max_size=8) | st.sampled_from(["items", "metadata", "rows"])
values = st.recursive(
    st.none() | st.integers(-(2**63), 2**63 - 1) | tricky_text,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(tricky_text, inner, max_size=3),
    max_leaves=6,
)
objects = st.fixed_dictionaries(
    {"spec": values, "metadata": st.fixed_dictionaries({"namespace": st.sampled_from(["mine", "theirs"])})}
)


def through(sieve, body, size=1 << 16):
    chunks = [body[start : start + size] for start in range(0, len(body), size)]
    return b"".join([*(piece for chunk in chunks for piece in sieve.feed(chunk)), *sieve.finish()])


@given(st.lists(objects, max_size=5), tricky_text, st.integers(1, 200), st.booleans(), st.booleans())
def test_a_list_loses_only_other_shards_objects_however_it_arrives(items, token, size, pretty, is_sorted):
    sent = {"kind": "List", "metadata": {"continue": token, "remainingItemCount": 7}, "items": items}
    body = json.dumps(sent, indent=2 if pretty else None, sort_keys=is_sorted, ensure_ascii=False).encode()
    assert json.loads(through(ListFilter(is_mine), body, size)) == {
        "kind": "List",
        "metadata": {"continue": token},
        "items": [item for item in items if is_mine(item["metadata"])],
    }


@given(st.lists(objects, max_size=5), st.integers(1, 200))
def test_a_watch_loses_only_other_shards_events_however_it_arrives(items, size):
    events = [{"type": "ADDED", "object": item} for item in items]
    always = [{"type": "BOOKMARK", "object": {"metadata": {}}}, {"type": "ERROR", "object": {"code": 410}}]
    body = "".join(json.dumps(event) + "\n" for event in events + always).encode()
    passed = list(map(json.loads, through(WatchFilter(is_mine), body, size).splitlines()))
    assert passed == [event for event in events if is_mine(event["object"]["metadata"])] + always


def test_an_absurdly_nested_object_passes_unchanged():
    body = b'{"items":[{"metadata":{"namespace":"mine"},"spec":' + b"[" * 5000 + b"]" * 5000 + b"}]}\n"
    assert through(ListFilter(is_mine), body) == body


@pytest.mark.parametrize("body", [b"", b'{"items":[{"metadata":{}}', b'{"items":[{"spec":1}]}', b"{}}"])
def test_a_list_that_cannot_be_judged_is_an_error(body):
    with pytest.raises(Unreadable):
        through(ListFilter(is_mine), body)


def test_the_size_limit_is_on_an_object_and_not_on_the_answer(monkeypatch):
    monkeypatch.setattr(filtering, "MAX_OBJECT_BYTES", 200)
    small, large = ({"metadata": {"namespace": "mine", "name": "x" * size}} for size in (10, 400))
    long_list = json.dumps({"items": [small] * 100}).encode()
    assert json.loads(through(ListFilter(is_mine), long_list, 50)) == json.loads(long_list)
    for sieve, answer in ((ListFilter, {"items": [large]}), (WatchFilter, {"object": large})):
        with pytest.raises(Unreadable, match="exceeds"):
            through(sieve(is_mine), json.dumps(answer).encode(), 50)


def lock_for(verb, name="", resource=LEASES, namespace="home"):
    return Lock.touched_by(Call(verb, resource, namespace, name), spec_of(), "home")


def test_only_the_lock_is_renamed_and_only_once():
    assert (
        lock_for("get", "lock").path
        == lock_for("get", "lock---one").path
        == LEASES.path("home", "lock---one")
    )
    assert lock_for("get", "lock---two") is None
    assert lock_for("get", "lock", namespace="elsewhere") is None
    assert lock_for("get", "lock", resource=PODS) is None
    other = b'{"metadata": {"name": "lock-2"}, "spec": {"holderIdentity": "me"}}'
    assert lock_for("create").rewrite(other, "application/json") == (other, False, None)


@pytest.mark.parametrize("name", ["lock", "lock---one"])
@pytest.mark.parametrize(("resource", "kind"), [(LEASES, "Lease"), (CONFIG_MAPS, "ConfigMap")])
def test_a_lock_in_protobuf_changes_in_its_name_alone(name, resource, kind):
    holder = "h" * 100  # With it, the new name makes a length take one more byte.
    write = lock_for("create", resource=resource).rewrite(lock_in_protobuf(kind, name, holder), PROTOBUF)
    assert write == (lock_in_protobuf(kind, "lock---one", holder), True, holder)


def test_the_holder_is_read_from_a_json_patch_of_the_annotation():
    path = f"/metadata/annotations/{LEADER_ANNOTATION.replace('/', '~1')}"
    body = json.dumps([{"op": "replace", "path": path, "value": '{"holderIdentity": "me"}'}]).encode()
    assert lock_for("patch", "lock", CONFIG_MAPS).rewrite(body, "application/json-patch+json").holder == "me"


@pytest.mark.parametrize(
    ("body", "content_type", "code"),
    [
        (b'{"metadata": {"name": "lock"', "application/json", 400),
        (lock_in_protobuf("Lease", "lock", "me")[:-1], PROTOBUF, 400),
        (b"metadata: {name: lock", "application/yaml", 400),
        (b"lock", "application/cbor", 415),
    ],
)
def test_a_lock_that_cannot_be_renamed_is_not_written(body, content_type, code):
    with pytest.raises(Refusal) as refused:
        lock_for("create").rewrite(body, content_type)
    assert refused.value.code == code


@pytest.mark.parametrize(
    ("headers", "is_served"),
    [
        ({"Host": "127.0.0.1:5443"}, True),
        ({"Host": "[::1]:5443"}, True),
        ({"Host": "localhost:5443", "Origin": "http://localhost:5443"}, True),
        ({}, False),
        ({"Host": "127.0.0.1.example.invalid:5443"}, False),
        ({"Host": "[::1"}, False),
        ({"Host": "127.0.0.1:5443", "Origin": "http://example.invalid"}, False),
        ({"Host": "127.0.0.1:5443", "Sec-Fetch-Site": "cross-site"}, False),
    ],
)
def test_only_a_program_that_names_loopback_is_served(headers, is_served):
    if is_served:
        check_caller(headers)
    else:
        with pytest.raises(Refusal):
            check_caller(headers)


def settings_in(directory, **changes):
    pod = {"namespace": "home", "pod_name": "operator-0", "pod_uid": "1"}
    return ProxySettings(state_dir=directory, **pod | changes)


def member_in(directory, **changes):
    return ProxyReplica(settings_in(directory, **changes), StateDirectory(directory))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"listen": "0.0.0.0:5443"}, "loopback"),
        ({"listen": "localhost:5443"}, "loopback"),
        ({"listen": "127.0.0.1:0"}, "fixed port"),
        ({"namespace": "Home"}, "Kubernetes name"),
        ({"pod_uid": None}, "--pod-name together"),
        ({"pod_name": None, "pod_uid": None}, "either it or --pod-name"),
        ({"sharding_config": "a", "shard_ordinal": 0}, "either it or --pod-name"),
        ({"pod_name": None, "pod_uid": None, "sharding_config": "a"}, "--sharding-config together"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, changes, cause):
    with pytest.raises(ValidationError, match=cause):
        settings_in(tmp_path, **changes)


@pytest.mark.parametrize("later", [spec_of("tier=a"), spec_of(shard="two")])
def test_only_the_first_spec_is_ever_loaded(tmp_path, later):
    first = member_in(tmp_path)
    first.obey(Order(spec=spec_of()))
    restarted = member_in(tmp_path)
    restarted.obey(Order(spec=later))
    restarted.obey(Order(reason="its config is gone"))
    report = member_in(tmp_path).report
    assert (report.current, report.expected_hash) == (spec_of(), later.hash)
    assert report.incarnation == first.report.incarnation
    assert "must restart" in report.unload_reason
    restarted.obey(Order(spec=spec_of()))
    assert restarted.report == first.report


def test_a_spec_without_limits_is_acknowledged_and_an_invalid_one_is_not_loaded(tmp_path):
    member = member_in(tmp_path)
    member.obey(Order(spec=spec_of("a in (")))
    assert (member.spec, member.report.expected_hash) == (None, "a in (")
    assert "invalid" in member.obstacle
    member.obey(Order(spec=ShardSpec(shard="all", hash="2")))
    assert (member.spec.hash, member.report.expected_hash, member.report.unload_reason) == ("2", "2", None)


def test_a_spec_that_cannot_be_saved_is_not_loaded(tmp_path):
    member = member_in(tmp_path)
    (tmp_path / ".spec.json.new").mkdir()
    member.obey(Order(spec=spec_of()))
    assert member.spec is None
    assert "cannot save" in member.obstacle


def test_a_damaged_or_foreign_spec_file_stops_the_proxy(tmp_path):
    member_in(tmp_path)
    with pytest.raises(StartError, match="another replica"):
        member_in(tmp_path, pod_uid="2")
    (tmp_path / "spec.json").write_text("{")
    with pytest.raises(StartError, match="damaged"):
        member_in(tmp_path)


def test_its_nats_user_can_only_report():
    assert SERVICE.nats_permissions() == {
        "publish": {"allow": ["sandfleet.internal.shards.report.>"]},
        "subscribe": {"allow": ["_INBOX.shard-proxy.>", "sandfleet.internal.shards.wake.>"]},
    }

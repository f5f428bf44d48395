import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.labels import Selector, is_reserved
from sandfleet.messages.requests import ClaimRequest, claim_id_in
from sandfleet.messages.subjects import is_identifier, token

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


def claim(**fields):
    return ClaimRequest.parse(json.dumps({"id": "a", "pool": "p", **fields}).encode())


@pytest.mark.parametrize(
    ("paths", "complaint"),
    [
        (["/data", "/data/"], "the same mountPath"),
        (["/data", "/data/out"], "'/data/out' is inside '/data'"),
        (["~/a//b", "/b", "~/a"], "'~/a/b' is inside '~/a'"),
    ],
)
def test_no_volume_is_mounted_on_or_inside_another(paths, complaint):
    def mounts(paths):
        return [{"pvName": "data", "mountPath": path} for path in paths]

    with pytest.raises(SandfleetError, match=complaint):
        claim(dynamicVolumesMount=mounts(paths))
    assert len(claim(dynamicVolumesMount=mounts(["/data", "/database"])).dynamic_volumes_mount) == 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a.b", "a_b"),
        ("a_b", "a=5Fb"),
        ("", "_"),
        ("*", "=2A"),
        ("é >", "=C3=A9=20=3E"),
        ("a" * 253, "a" * 253),
    ],
)
def test_a_name_becomes_the_token_that_the_contract_gives(text, expected):
    assert token(text) == expected


@given(
    st.sets(st.text(min_size=1) | st.text("a._=", min_size=1).map(lambda text: "é" * 50 + text), min_size=2)
)
def test_tokens_are_safe_short_and_distinct(names):
    tokens = {token(name) for name in names}
    assert len(tokens) == len(names)
    assert all(re.fullmatch(r"[A-Za-z0-9_=-]{1,255}", each) for each in tokens)


@pytest.mark.parametrize("text", ["", "_", "-a", "a-", "a.b", "a\n", "é", "a" * 64, None, 7])
def test_what_is_no_owner_or_claim_id(text):
    assert not is_identifier(text)


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("", True),
        ("a=1", True),
        (" a == 1 , example.com/b = ", True),
        ("a=2", False),
        ("a!=2,c!=2", True),
        ("a in (2, 1)", True),
        ("a notin(1,2)", False),
        ("c notin (1)", True),
        ("a,!c", True),
        ("! a", False),
    ],
)
def test_selectors_mean_what_they_mean_to_kubectl(text, matches):
    assert Selector.parse(text).matches({"a": "1", "example.com/b": ""}) is matches


@pytest.mark.parametrize(
    "text", ["a=1,", ",", "=1", "a=b=c", "a in 1", "a in (1", "a b", "a=é", "!a=1", "a>1"]
)
def test_a_malformed_selector_is_refused(text):
    with pytest.raises(ValueError, match=r"cannot read|must be"):
        Selector.parse(text)


def test_reserved_prefixes_include_their_subdomains_only():
    keys = [
        "sandfleet.io/a",
        "e2b.agents.kruise.io/a",
        "notsandfleet.io/a",
        "app.kubernetes.io/name",
        "sandfleet.io",
    ]
    assert [is_reserved(key) for key in keys] == [True, True, False, False, False]


def test_the_defaults_are_the_contracts():
    assert claim().plain() == {
        "id": "a",
        "pool": "p",
        "namespace": "default",
        "timeoutSeconds": 60,
        "lifetimeSeconds": 3600,
        "wait": True,
        "createOnNoStock": False,
        "pauseOnExpiry": False,
        "acceptDataLoss": False,
        "autoResume": False,
        "pauseWhenIdleSeconds": 0,
        "speculate": False,
        "reserveFailedSandbox": False,
        "labels": {},
        "annotations": {},
        "envVars": {},
        "dynamicVolumesMount": [],
        "skipInitRuntime": False,
        "requiredFeatures": [],
    }


def test_bodies_that_mean_the_same_have_one_digest_in_every_release():
    saved_on_windows = b'\xef\xbb\xbf{\r\n "pool": "p", "wait": true, "labels": null,\r\n "id": "a"}\r\n'
    assert ClaimRequest.parse(saved_on_windows).digest() == claim().digest() == "3b4a2ba698797f78c9bf3bdf"
    assert (
        claim(timeoutSeconds=5, labels={"a": "", "b": ""}).digest()
        == claim(labels={"b": "", "a": ""}, timeoutSeconds=5.0).digest()
    )
    assert claim(timeoutSeconds=5).digest() != claim().digest()
    assert claim_id_in(saved_on_windows) == "a"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"timeout_seconds": 5}, "timeout_seconds: unknown field, did you mean timeoutSeconds?"),
        ({"Pool": None}, "Pool: unknown field, did you mean pool?"),
        ({"owner": "bob"}, "owner: unknown field, the fields are id, snapshot, template, pool, "),
        ({"timeoutSeconds": "5"}, "timeoutSeconds: must be a valid number"),
        ({"timeoutSeconds": True}, "timeoutSeconds: must be a valid number"),
        ({"lifetimeSeconds": 0}, "lifetimeSeconds: must be greater than 0"),
        ({"pool": "../secrets"}, "pool: '../secrets' is not a Kubernetes name"),
        ({"labels": {"a": 1}}, "labels.a: must be a valid string"),
        ({"labels": {"a": "x" * 64}}, "labels: value 'xxx"),
        ({"labels": {"a/b/c": ""}}, "labels: key 'a/b/c'"),
        (
            {"annotations": {"agents.kruise.io/lock": ""}},
            "annotations: key 'agents.kruise.io/lock' has a prefix",
        ),
    ],
)
def test_a_bad_field_is_named(fields, message):
    with pytest.raises(SandfleetError) as failure:
        claim(**fields)
    assert failure.value.message.startswith(message)


@given(st.dictionaries(st.sampled_from(sorted(claim().plain())) | st.text(), JSON, max_size=3))
def test_any_body_is_a_request_or_a_short_printable_invalid(fields):
    try:
        assert len(claim(**fields).digest()) == 24
    except SandfleetError as error:
        assert (error.code, error.message.isprintable(), len(error.message) < 2000) == ("invalid", True, True)

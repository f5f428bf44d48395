"""How search reads selectors, options, paths and tokens."""

import base64
import contextlib
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandfleet.inventory.query import Cursor, Operator, Position, SortKey
from sandfleet.kube import Resource
from sandfleet.search.fleet import version_rank
from sandfleet.search.grants import EVERYTHING, Grant, Place, places_in
from sandfleet.search.options import parse_options
from sandfleet.search.paths import Objects, attributes_of, segments_of, target_of
from sandfleet.search.result_warnings import MAX_WARNINGS, warning_headers
from sandfleet.search.selectors import parse_fields, parse_labels
from sandfleet.search.status import BadRequest, Refusal
from sandfleet.search.tokens import Progress, progress_of, token_for
from sandfleet.search.versions import version_in, version_text

IN, NOT_IN, EXISTS, ABSENT, GREATER, LESS = Operator
LABEL = "search.clusterpedia.io"
FLEET = "/apis/clusterpedia.io/v1beta1/resources"


def test_label_selectors_have_the_grammar_of_kubernetes():
    assert parse_labels(" a=1, b == 2,c!=,a.io/d in (x, y),in notin(z),f, ! g,h>1,i<-2 ") == [
        ("a", IN, ("1",)),
        ("b", IN, ("2",)),
        ("c", NOT_IN, ("",)),
        ("a.io/d", IN, ("x", "y")),
        ("in", NOT_IN, ("z",)),
        ("f", EXISTS, ()),
        ("g", ABSENT, ()),
        ("h", GREATER, ("1",)),
        ("i", LESS, ("-2",)),
    ]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("spec.a==x y", (("spec", "a"), IN, ("x y",))),
        (r".a!=1\,2\=3\\", (("a",), NOT_IN, ("1,2=3\\",))),
        (r"a in (r.io/i:1, \(b\),)", (("a",), IN, ("r.io/i:1", "(b)", ""))),
        ("m.a['a.io/b']=", (("m", "a", "a.io/b"), IN, ("",))),
        ('!m."a.b, =c".d', (("m", "a.b, =c", "d"), ABSENT, ())),
        ("a[0].b[].c[*]", (("a", 0, "b", None, "c", None), EXISTS, ())),
    ],
)
def test_field_selectors_take_any_path(selector, expected):
    assert parse_fields(selector) == [expected]


@pytest.mark.parametrize(
    ("parameters", "named"),
    [
        *(
            ({"labelSelector": text}, "label selector")
            for text in ("a,", ",a", "!a=b", "a b", "a=b=c", "a in b")
        ),
        ({"labelSelector": "-a=b"}, '"-a" is not a label key'),
        ({"labelSelector": "a..b/c=d"}, '"a..b/c" is not a label key'),
        ({"labelSelector": "a=b c"}, '"b c"'),
        ({"labelSelector": "a>b"}, "not an integer"),
        ({"labelSelector": ",".join(["a"] * 33)}, "more than 32 terms"),
        ({"fieldSelector": "a>1"}, "compares as text"),
        *(
            ({"fieldSelector": text}, "field selector")
            for text in ("a.", "a[x]", "a['b", "a[-1]", "a." * 40 + "a")
        ),
        ({"labelSelector": f"{LABEL}/cluster=a"}, "cluster is not a search label"),
        ({"labelSelector": "shadow.clusterpedia.io/cluster-name=a"}, "is not a search label"),
        *(({"labelSelector": f"{LABEL}/names{rest}"}, "needs =") for rest in ("", "=", ">1")),
        *(({"labelSelector": f"{LABEL}/{name}!=1"}, "notin") for name in ("limit", "orderby", "owner-uid")),
        ({"labelSelector": f"{LABEL}/limit in (1,2)"}, "one value"),
        ({"labelSelector": f"{LABEL}/forward=true"}, "forwarding"),
        ({"labelSelector": f"{LABEL}/inject-events=true"}, "event injection"),
        ({"limit": "-1"}, "limit"),
        ({"limit": "9" * 5000}, "limit"),
        ({"withContinue": "yes"}, "true or false"),
        ({"names": "a,,b"}, "empty value"),
        ({"orderby": "kind"}, '"kind"'),
        ({"since": "2025-13-01"}, "2025-13-01"),
        ({"before": "12345"}, "12345"),
        ({"since": "2025-01-02", "before": "2025-01-01"}, "later than"),
        ({"ownerGR": "deployments.apps"}, "need owner-name"),
        ({"ownerUID": "u", "ownerSeniority": "9"}, "0 to 8"),
    ],
)
def test_bad_options_are_refused_by_name(parameters, named):
    with pytest.raises(BadRequest) as refusal:
        parse_options(parameters)
    assert named in str(refusal.value)


@pytest.mark.parametrize(
    "text",
    [
        "2025-01-01",
        "2025-01-01 00:00:00",
        "2025-01-01T01:00:00+01:00",
        "2025-01-01T01:00:00 01:00",
        "2024-12-31T23:59:59.5Z",
        "1735689600",
        "1735689599001",
    ],
)
def test_times_are_read_to_the_next_whole_second(text):
    assert parse_options({"since": text}).since == 1735689600


def test_sort_keys_keep_their_order():
    order = parse_options({"labelSelector": f"{LABEL}/orderby in (name_desc,created_at,cluster_asc)"}).order
    assert order == (SortKey("name", True), SortKey("created_at"), SortKey("cluster"))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    st.sampled_from(["labelSelector", "fieldSelector", "orderby", "since", "limit", "continue"]),
    st.lists(st.sampled_from([*"a1.,=!<()[]'\"\\ \0é²", " in ", f"{LABEL}/limit"])).map("".join),
)
def test_any_text_is_read_or_refused(name, text):
    with contextlib.suppress(BadRequest):
        progress_of(parse_options({name: text}), "pods")


def test_a_token_holds_its_place_and_nothing_that_a_database_would_refuse():
    def read(token):
        return progress_of(parse_options({"continue": token}), "pods")

    progress = Progress(Cursor(Position("a", "/v1/pods", "", "é\x01", 1, 2), 3), 4)
    token = token_for(progress, parse_options({}), "pods")
    assert read(token) == progress
    for old, new in (
        (b'"a"', rb'"\u0000"'),
        (b'"a"', rb'"\ud800"'),
        (b",2]", b",%d]" % 2**63),
        (b",3,", b",-3,"),
    ):
        with pytest.raises(BadRequest):
            read(base64.urlsafe_b64encode(base64.urlsafe_b64decode(token + "==").replace(old, new)).decode())


@pytest.mark.parametrize(
    ("path", "target", "asked"),
    [
        ("api/v1/namespaces/n", (None, Resource("", "v1", "namespaces"), None, "n"), ("api", "v1")),
        ("apis/g/v1/namespaces/n/xs/a%3Ab", (None, Resource("g", "v1", "xs"), "n", "a:b"), ("apis", "g")),
        ("clusters/%61//api/v1/pods/", ("a", Resource("", "v1", "pods"), None, None), ("clusters", "a")),
        (
            "clusters/\udcff/api/v1/pods",
            ("\ufffd", Resource("", "v1", "pods"), None, None),
            ("clusters", "\ufffd"),
        ),
    ],
)
def test_a_path_is_authorised_as_it_is_routed(path, target, asked):
    segments = segments_of(f"{FLEET}/{path}")
    attributes = attributes_of(segments)["resourceAttributes"]
    assert target_of(segments) == Objects(*target)
    assert [attributes[key] for key in ("verb", "resource", "name", "subresource")] == [
        "get",
        "resources",
        *asked,
    ]


def test_only_rules_of_the_grants_group_with_list_name_places():
    rule = {"apiGroups": ["search.sandfleet.io"], "verbs": ["list"], "resources": ["a"]}
    rules = [
        rule | {"resources": ["b", "*"], "resourceNames": ["n", "*", "", "a b"], "verbs": ["*"]},
        rule | {"resources": ["whole"]},
        rule | {"resourceNames": ["*"]},
        rule | {"verbs": ["get", "watch"]},
        rule | {"apiGroups": ["*"]},
        rule | {"resources": ["a/b"]},
    ]
    grant = Grant(places_in(rules))
    assert grant.places == [("*", "n"), ("b", "n"), ("whole", "*")]
    assert (grant.namespaces_in("a"), grant.namespaces_in("whole")) == ({"n"}, None)
    assert [grant.covers(*place) for place in (("a", "n"), ("whole", ""), ("b", ""), ("b", "m"))] == [
        True,
        True,
        False,
        False,
    ]


def test_a_version_counts_only_under_the_grant_that_it_was_given_under():
    grants = (EVERYTHING, Grant([Place("a", "n")]), Grant([Place("a", "m")]))
    for giver in grants:
        text = version_text(1 << 60, giver)
        assert version_in(text, giver) == 1 << 60
        for other in set(grants) - {giver}:
            with pytest.raises(Refusal, match="list again"):
                version_in(text, other)


def test_versions_sort_as_kubernetes_prefers():
    versions = ["v10", "v2", "v1", "v2beta1", "v1beta2", "v1beta1", "v3alpha1", "other"]
    assert sorted(set(versions), key=version_rank) == versions


def test_warnings_past_the_limit_are_counted():
    headers = warning_headers(["text"] * (MAX_WARNINGS + 5))
    assert len(headers) == MAX_WARNINGS and "6 more warnings" in headers[-1][1]


def test_declaring_the_service_does_not_import_sqlalchemy():
    program = "import sys, sandfleet.search.service; sys.exit('sqlalchemy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0

import copy

import orjson
import pytest

from sandfleet.inventory.model import ResourceType
from sandfleet.kube import Resource
from sandfleet.search.tables import collection_table, table_for
from sandfleet.search.tables.ages import DAY, HOUR, YEAR, moment, span
from sandfleet.search.tables.builtin import COLUMNS
from sandfleet.search.tables.jsonpath import MAX_PATH_CHARS, MAX_VALUES_PER_STEP, JsonPath
from tests.support.table_samples import SAMPLES

NOW = moment("2026-01-01T00:05:30Z")
METADATA = {
    "name": "one",
    "namespace": "team",
    "creationTimestamp": "2026-01-01T00:00:00Z",
    "annotations": {"shadow.clusterpedia.io/cluster-name": "east"},
}


def table(group, plural, objects, columns=(), include="None"):
    resource = Resource(group, "v1", plural)
    type_ = ResourceType(resource=resource, kind="", singular="", namespaced=True, columns=columns)
    return table_for(type_, objects, include=include, now=NOW)


def only_row(found):
    (row,) = found["rows"]
    return dict(zip((column["name"] for column in found["columnDefinitions"]), row["cells"], strict=True))


def test_an_unknown_resource_shows_cluster_name_and_age():
    found = table("example.com", "pods", [{"metadata": METADATA}])
    assert (found["apiVersion"], found["kind"], found["metadata"]) == ("meta.k8s.io/v1", "Table", {})
    assert list(only_row(found).items()) == [("Cluster", "east"), ("Name", "one"), ("Age", "5m30s")]


def test_a_row_carries_as_much_of_its_object_as_was_asked_for():
    obj = {"metadata": METADATA, "data": {"a": "b"}}
    carried = [
        table("", "configmaps", [obj], include=include)["rows"][0]["object"]
        for include in ("None", "Metadata", "Object")
    ]
    partial = {"apiVersion": "meta.k8s.io/v1", "kind": "PartialObjectMetadata", "metadata": METADATA}
    assert carried == [None, partial, obj]


def test_a_secret_does_not_pass_for_empty():
    assert only_row(table("", "secrets", [{"metadata": METADATA}]))["Data"] == "<unknown>"


def test_a_collection_names_each_kind():
    objects = [
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": METADATA},
        {"apiVersion": "v1", "kind": "Node", "metadata": METADATA | {"namespace": None}},
        {"apiVersion": 7, "kind": [7], "metadata": 7},
    ]
    found = collection_table(objects, include="None", now=NOW)
    names = [column["name"] for column in found["columnDefinitions"]]
    assert names == ["Cluster", "Group", "Version", "Kind", "Namespace", "Name", "Age"]
    assert [row["cells"] for row in found["rows"]] == [
        ["east", "apps", "v1", "Deployment", "team", "one", "5m30s"],
        ["east", "", "v1", "Node", "", "one", "5m30s"],
        [None] * 7,
    ]


def test_a_mistyped_field_blanks_only_the_cells_that_read_it():
    obj = {"metadata": METADATA, "spec": {"replicas": "two"}, "status": {"availableReplicas": [1]}}
    row = only_row(table("apps", "deployments", [obj]))
    assert [name for name, cell in row.items() if cell is None] == [
        "Ready",
        "Available",
        "Containers",
        "Images",
    ]


def spoiled(value):
    """Copies of a value with one part, at any depth, of the wrong type."""
    yield from (None, "odd", 7, [7], {"odd": 7})
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for key in keys:
        for part in spoiled(value[key]):
            changed = copy.copy(value)
            changed[key] = part
            yield changed


@pytest.mark.parametrize(("group", "plural"), COLUMNS)
def test_no_odd_object_breaks_a_table(group, plural):
    samples = [obj for resource, obj in SAMPLES if resource.plural == plural] or [{}]
    objects = [odd for obj in samples for odd in spoiled({"metadata": METADATA} | obj) if type(odd) is dict]
    found = table(group, plural, objects, include="Metadata")
    assert {type(cell) for row in found["rows"] for cell in row["cells"]} <= {str, int, bool, type(None)}
    assert orjson.dumps(found)


@pytest.mark.parametrize(
    "column",
    [
        {},
        {"type": "string", "jsonPath": 7, "priority": "high"},
        {"type": "string", "jsonPath": ".metadata[name"},
        {"type": "string", "jsonPath": ".spec.null"},
        {"type": "colour", "jsonPath": ".metadata.name"},
        {"type": "integer", "jsonPath": ".spec.flag"},
        {"type": "date", "jsonPath": ".metadata.name"},
        {"type": "date", "jsonPath": ".spec.flag"},
    ],
)
def test_an_odd_custom_column_is_blank(column):
    obj = {"metadata": METADATA, "spec": {"flag": True, "null": None}}
    assert table("example.com", "things", [obj], (column,))["rows"][0]["cells"] == ["east", "one", None]


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [
        (-5, "<invalid>"),
        (-1, "0s"),
        (119.9, "119s"),
        (120, "2m"),
        (599, "9m59s"),
        (3 * HOUR - 1, "179m"),
        (3 * HOUR + 59, "3h"),
        (2 * DAY - 1, "47h"),
        (8 * DAY - 1, "7d23h"),
        (2 * YEAR + DAY, "2y1d"),
        (9 * YEAR + DAY, "9y"),
    ],
)
def test_ages_grow_coarser(seconds, shown):
    assert span(seconds) == shown


DOCUMENT = {
    "labels": {"a.io/b": "dotted"},
    "items": [{"n": 1, "s": "x)]", "on": True}, {"n": 2, "s": "y", "m": 2}, {"n": "3"}, 4],
}


@pytest.mark.parametrize(
    ("path", "found"),
    [
        (r".labels.a\.io/b", ["dotted"]),
        (r".labels['a\.io/b']", ["dotted"]),
        ("$.labels.*", ["dotted"]),
        (".items[*].n", [1, 2, "3"]),
        (".items[-1]", [4]),
        (".items[9]", []),
        (".items[-9]", []),
        (".items[1:3].n", [2, "3"]),
        (".items[::2].n", [1, "3"]),
        (".items[1,0].n", [2, 1]),
        ("..s", ["x)]", "y"]),
        ('.items[?(@.s=="x)]")].n', [1]),
        (".items[?(@.s != 'y')].n", [1]),
        (".items[?(@.n>=2)].s", ["y"]),
        (".items[?(@.on==true)].n", [1]),
        (".items[?(@.on==1)].n", []),
        (".items[?(@.n==@.m)].s", ["y"]),
        (".items[?(@.m)].s", ["y"]),
        (".labels[0]", []),
        (".items.n", []),
    ],
)
def test_jsonpath_finds(path, found):
    assert JsonPath(path).find(DOCUMENT) == found


@pytest.mark.parametrize(
    "path",
    [
        "name",
        ".a[",
        ".a[b]",
        ".a[::0]",
        ".a[1:2:3:4]",
        ".a[?(@.b==c)]",
        ".a" * MAX_PATH_CHARS,
    ],
)
def test_jsonpath_refuses_what_it_cannot_read(path):
    with pytest.raises(ValueError):
        JsonPath(path)


def test_jsonpath_bounds_a_path_that_multiplies_its_matches():
    nested = 1
    for _ in range(40):
        nested = [nested]
    assert JsonPath("[0,0]" * 40).find(nested) == [1] * MAX_VALUES_PER_STEP

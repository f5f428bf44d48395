"""Selectors, orders and paging on both databases, against a plain reading of the same objects."""

import json
import os
import random
from datetime import UTC, datetime

import pytest

from sandfleet.inventory import scan
from sandfleet.inventory.matching import object_passes
from sandfleet.inventory.model import CLUSTER_ANNOTATION
from sandfleet.inventory.query import Cursor, FieldTest, LabelTest, Operator, Owner, Query, SortKey
from tests.support.inventories import CONFIG_MAP, DEPLOYMENT, NODE, POD, REPLICA_SET, fill, thing

IN, NOT_IN, EXISTS, ABSENT, GREATER, LESS = Operator
CLUSTERS = ("a", "a-b", "b")
TYPES = {type_.kind: type_ for type_ in (CONFIG_MAP, NODE, POD)}
NAMESPACES = ("default", "n", "n-1")
NAMES = ("B", "a", "a-b", "a.b", "a_b", "a%", "ab", "b:c", "z", "é", "10", "9")
LABELS = {"app": ("web", "web-2", "", "Web"), "a.io/rank": ("1", "5", "10", "x"), "ap": ("web",)}
FIELD_VALUES = ("x", "X", "a b", 'q"\\', "é", "nul\0", 3, 1.5, True, None, "", "3", ["x", "y"], {"k": "x"})
FIELD_TEXTS = ("x", "a b", 'q"\\', "é", "nul\0", "3", "1.5", "true", "", "y", "null", "%", "'; --")
PATHS = (("spec", "v"), ("spec", "v", "k"), ("spec", "v", 1), ("spec", "v", None), ("spec", "no", "k"))
SEED = int(os.environ.get("SANDFLEET_TEST_SEED", "1"))
EPOCH = 1_700_000_000


def random_objects(dice, type_):
    keys = [(namespace, name) for namespace in (NAMESPACES if type_.namespaced else [""]) for name in NAMES]
    return [
        thing(
            name,
            namespace,
            labels={key: dice.choice(values) for key, values in LABELS.items() if dice.random() < 0.6},
            owner=dice.choice((None, "x", "y")),
            metadata={
                "resourceVersion": str(dice.choice((2, 9, 10, 100))),
                "creationTimestamp": datetime.fromtimestamp(EPOCH + dice.randrange(4), UTC).isoformat(),
            },
            spec={"v": dice.choice(FIELD_VALUES), "padding": "." * (20_000 if dice.random() < 0.05 else 0)},
        )
        for namespace, name in dice.sample(keys, len(keys) * 3 // 4)
    ]


def random_query(dice):
    def some(choices, most=3):
        return tuple(dice.sample(choices, dice.randint(1, min(most, len(choices)))))

    def few(make):
        return tuple(make() for _ in range(dice.choice((0, 0, 0, 1, 1, 2))))

    def label():
        key, operator = dice.choice(list(LABELS)), dice.choice([IN, IN, *Operator])
        return LabelTest(key, operator, ("5",) if operator in (GREATER, LESS) else some(LABELS[key]))

    def field():
        path, texts = dice.choice(
            [
                (dice.choice(PATHS), FIELD_TEXTS),
                (dice.choice(PATHS[:2]), FIELD_TEXTS),
                (("metadata", "name"), NAMES),
                (("metadata", "namespace"), ("", *NAMESPACES)),
                (("metadata", "uid"), [f"uid-{name}" for name in NAMES]),
            ]
        )
        return FieldTest(path, dice.choice((IN, IN, IN, NOT_IN, NOT_IN, EXISTS, ABSENT)), some(texts))

    def rarely(value, otherwise=None):
        return value if dice.random() < 0.1 else otherwise

    owner = rarely(Owner(cluster=dice.choice(CLUSTERS), uid="uid-x"))
    clusters = [owner.cluster] if owner else some(CLUSTERS)
    sources = [(cluster, type_.resource) for type_ in some(list(TYPES.values())) for cluster in clusters]
    columns = ("cluster", "namespace", "name", "created_at", "resource_version")
    sorted_by = dice.sample(columns, dice.choice((0, 0, 0, 1, 1, 2, 5)))
    return Query(
        sources=rarely(sources[1:], sources),
        granted={cluster: frozenset(some(NAMESPACES, 2)) for cluster in rarely(some(CLUSTERS), ())},
        labels=few(label),
        fields=few(field),
        name_parts=rarely(some(("a", "b", "%", "_", "B"), 2), ()),
        excluded_name_parts=rarely(("b",), ()),
        since=rarely(EPOCH + 1),
        before=rarely(EPOCH + 3),
        owner=owner,
        order=tuple(SortKey(column, dice.random() < 0.5) for column in sorted_by),
    )


def facts(obj):
    metadata = obj["metadata"]
    return {
        "cluster": metadata["annotations"][CLUSTER_ANNOTATION],
        "resource": obj["kind"],
        "namespace": metadata.get("namespace", ""),
        "name": metadata["name"],
        "created_at": datetime.fromisoformat(metadata["creationTimestamp"]).timestamp(),
        "resource_version": int(metadata["resourceVersion"]),
    }


def at(value, path):
    if not path:
        return [] if value is None else [value]
    step, rest = path[0], path[1:]
    if isinstance(value, dict):
        return at(value.get(step), rest)
    if isinstance(value, list):
        return [found for i, item in enumerate(value) if step in (i, None) for found in at(item, rest)]
    return []


def passes(found, operator, values):
    texts = {value if isinstance(value, str) else json.dumps(value) for value in found}
    numbers = [int(text) for text in texts if text.isdecimal()]
    return {
        IN: bool(texts & set(values)),
        NOT_IN: not texts & set(values),
        EXISTS: bool(found),
        ABSENT: not found,
        GREATER: any(number > 5 for number in numbers),
        LESS: any(number < 5 for number in numbers),
    }[operator]


def is_in_scope(obj, query):
    cluster, namespace = (facts(obj)[part] for part in ("cluster", "namespace"))
    is_granted = namespace in query.granted.get(cluster, [namespace])
    return is_granted and (cluster, TYPES[obj["kind"]].resource) in query.sources


def expected(objects, query):
    def matches(obj):
        known = facts(obj)
        return (
            is_in_scope(obj, query)
            and all(passes(at(obj, ("metadata", "labels", key)), *test) for key, *test in query.labels)
            and all(
                passes(at(obj, path) or ([""] if operator in (IN, NOT_IN) else []), operator, values)
                for path, operator, values in query.fields
            )
            and all(part in known["name"] for part in query.name_parts)
            and not any(part in known["name"] for part in query.excluded_name_parts)
            and (query.since or 0) <= known["created_at"] < (query.before or 2 * EPOCH)
            and (not query.owner or query.owner.uid in at(obj, ("metadata", "ownerReferences", 0, "uid")))
        )

    found = sorted(filter(matches, objects), key=lambda obj: list(facts(obj).values()))
    for column, descending in reversed(query.order):
        found.sort(key=lambda obj, column=column: facts(obj)[column], reverse=descending)
    return found


@pytest.mark.system
async def test_any_query_in_any_pages_gives_what_a_plain_reading_gives(ends, monkeypatch):
    # Small enough for these few objects to take every path.
    monkeypatch.setattr(scan, "BATCH_ROWS", 25)
    monkeypatch.setattr(scan, "FEW", 5)
    monkeypatch.setattr(scan, "MANY", 20)
    (inventory, reader), dice, objects = ends, random.Random(SEED), []
    for cluster in CLUSTERS:
        for type_ in TYPES.values():
            await fill(inventory, cluster, type_, random_objects(dice, type_))
            objects += (replacements := random_objects(dice, type_))
            writer = await fill(inventory, cluster, type_, replacements)
            keys = {(facts(obj)["namespace"], facts(obj)["name"]) for obj in replacements}
            await writer.sweep(lambda *key, keys=keys: key in keys)

    matched = 0
    for _ in range(120):
        query, skip = random_query(dice), dice.choice((0, 0, 1, 7))
        wanted = expected(objects, query)[skip:]
        limit, max_bytes = dice.choice((1, 2, 5)) + len(wanted) // 3, dice.choice((1 << 30, 1 << 30, 25_000))
        seconds = 0 if len(query.sources) < 3 and dice.random() < 0.2 else 60
        got, cursor = [], Cursor(skip=skip)
        while cursor:
            page = await reader.page(
                query, cursor, limit=limit, max_bytes=max_bytes, count=True, seconds=seconds
            )
            got += map(json.loads, page.objects)
            assert len(page.objects) <= limit and sum(map(len, page.objects)) <= max_bytes
            assert page.remaining == len(wanted) - len(got) or (page.remaining, seconds) == (None, 0), query
            cursor = page.next
        assert got == wanted, query
        as_a_watch_decides = [obj for obj in objects if is_in_scope(obj, query) and object_passes(query, obj)]
        assert sorted(as_a_watch_decides, key=str) == sorted(expected(objects, query), key=str), query
        matched += bool(wanted)
    assert matched > 50


@pytest.mark.parametrize("order", [(), (SortKey("name", True),), (SortKey("created_at"),)])
async def test_changes_between_pages_neither_repeat_nor_hide_other_objects(ends, order):
    inventory, reader = ends
    lasting = [f"{i:02}" for i in range(30)]
    writer = await fill(inventory, "a", POD, [thing(name) for name in lasting])
    query, cursor, seen = Query(sources=[("a", POD.resource)], order=order), Cursor(), []
    while cursor:
        page = await reader.page(query, cursor, limit=7, max_bytes=1 << 20)
        seen += [json.loads(body)["metadata"]["name"] for body in page.objects]
        await writer.write([thing(f"{seen[0]}-{len(seen)}")], [("default", seen[-1])], len(seen))
        cursor = page.next
    assert sorted(name for name in seen if "-" not in name) == lasting


async def test_owners_are_followed_within_their_cluster(ends):
    inventory, reader = ends
    for cluster in "ab":
        await fill(inventory, cluster, DEPLOYMENT, [thing("web"), thing("db")])
        await fill(inventory, cluster, NODE, [thing("node", "")])
    await fill(inventory, "a", REPLICA_SET, [thing("web-1", owner="web"), thing("db-1", owner="db")])
    await fill(inventory, "b", REPLICA_SET, [thing("db-1", owner="web")])
    not_controlled = {"ownerReferences": [{"uid": "uid-web-1"}]}
    pods = [thing(f"of-{owner}", owner=owner) for owner in ("web-1", "db-1", "node")]
    await fill(inventory, "a", POD, [*pods, thing("loose", metadata=not_controlled)])
    everything = tuple(type_.resource for type_ in (DEPLOYMENT, REPLICA_SET, NODE))

    async def owned(namespace="default", resources=everything, granted=None, **owner):
        query = Query(
            sources=[("a", POD.resource)],
            fields=(FieldTest(("metadata", "namespace"), IN, (namespace,)),),
            granted={"a": frozenset([granted])} if granted else {},
            owner=Owner(cluster="a", resources=resources, **owner),
        )
        page = await reader.page(query, Cursor(), limit=10, max_bytes=1 << 20)
        return [json.loads(body)["metadata"]["name"] for body in page.objects]

    assert await owned(uid="uid-web-1") == await owned(name="web-1") == ["of-web-1"]
    assert await owned(uid="uid-web", seniority=1) == await owned(name="web", seniority=1) == ["of-web-1"]
    assert await owned(name="node") == ["of-node"]
    assert await owned(name="web", seniority=1, granted="default") == ["of-web-1"]
    assert await owned(name="node", granted="default") == await owned(name="web-1", granted="other") == []
    assert await owned(name="web") == await owned(name="web", seniority=8) == []
    assert await owned(name="web-1", resources=(DEPLOYMENT.resource,)) == []
    assert await owned("elsewhere", name="web-1") == []

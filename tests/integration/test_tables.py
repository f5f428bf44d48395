"""Our tables beside those that the API server makes of the same objects."""

import contextlib
import copy
import time

from sandfleet.inventory.model import ResourceType
from sandfleet.kube import NotServed, Resource
from sandfleet.kube.resource import CRDS, EVENTS, PODS
from sandfleet.search.tables import table_for
from sandfleet.search.tables.builtin import COLUMNS
from tests.support.table_samples import HELD, LONG_AGO, SAMPLES
from tests.support.waiting import eventually

AS_TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"
CLUSTER_SCOPED = {"namespaces", "nodes", "persistentvolumes", "storageclasses"}


async def compare_with_server(world, resource, columns=(), differing=()):
    namespace = "" if resource.plural in CLUSTER_SCOPED else world.namespace
    before = time.time()
    theirs = await world.kube.call(
        "GET", resource.path(namespace), query={"includeObject": "Object"}, accept=AS_TABLE
    )
    after = time.time()
    objects = [row["object"] for row in theirs["rows"]]
    assert objects, resource
    type_ = ResourceType(resource=resource, kind="", singular="", namespaced=True, columns=columns)
    # The server read its clock at some time during the call.
    moments = [*range(int(before) + 1, int(after) + 1), before]
    ours = [table_for(type_, objects, include="None", now=now) for now in moments]

    def headings(table):
        return [(c["name"], c["priority"], c["format"] == "name") for c in table["columnDefinitions"]]

    assert headings(ours[0]) == [("Cluster", 0, False), *headings(theirs)]
    return [
        (resource.plural, row["object"]["metadata"]["name"], name, cell, candidates)
        for index, row in enumerate(theirs["rows"])
        for position, ((name, *_), cell) in enumerate(zip(headings(theirs), row["cells"], strict=True), 1)
        if cell not in (candidates := [table["rows"][index]["cells"][position] for table in ours])
        and (resource.plural, name) not in differing
    ]


async def create_sample(world, cleanup, name, resource, sample):
    namespace = "" if resource.plural in CLUSTER_SCOPED else world.namespace
    obj = copy.deepcopy(sample)
    obj["metadata"] = obj.get("metadata", {}) | {"name": name, "namespace": namespace}
    if resource == EVENTS:
        obj["involvedObject"]["namespace"] = namespace
    await world.kube.create(resource, obj)
    if status := obj.get("status"):
        await world.kube.patch(resource, namespace, name, {"status": status}, subresource="status")
    delete = ("DELETE", resource.path(namespace, name), {"propagationPolicy": "Background"})
    if obj["metadata"].get("finalizers") == HELD["finalizers"]:
        await world.kube.call(*delete)
        cleanup.push_async_callback(
            world.kube.patch, resource, namespace, name, {"metadata": {"finalizers": None}}
        )
    elif resource != PODS:  # Kubernetes may have collected one that ended; the world removes the rest.
        cleanup.push_async_callback(world.kube.call, *delete)


async def test_the_common_kinds_have_the_cells_that_the_api_server_gives_them(world):
    async with contextlib.AsyncExitStack() as cleanup:
        for index, (resource, sample) in enumerate(SAMPLES):
            await create_sample(world, cleanup, f"{world.namespace}-{index}", resource, sample)
        differences = []
        for group, plural in COLUMNS:
            resource = Resource(group, "v1", plural)
            differences += await compare_with_server(world, resource, differing=[("secrets", "Data")])
    assert differences == []


async def test_a_custom_resource_has_the_cells_that_the_api_server_gives_it(world):
    paths = {
        "string": [
            '.spec.conditions[?(@.type=="Ready")].status',
            ".spec.conditions[?(@.type != 'Ready')].type",
            ".spec.conditions[?(@.tries>1)].type",
            ".spec.conditions[?(@.tries)].type",
            ".spec.conditions[*].type",
            ".spec.conditions[-1].type",
            ".spec.conditions[1:].type",
            ".spec.conditions[5].type",
            ".spec..tries",
            r".metadata.labels.example\.com/tier",
            r".metadata.labels['example\.com/tier']",
            ".metadata.labels.*",
            ".spec.conditions",
            ".spec.size",
            ".spec.share",
            ".spec.on",
            ".spec.absent",
        ],
        "integer": [".spec.size", ".spec.share", ".spec.on", ".metadata.name"],
        "number": [".spec.size", ".spec.share", ".metadata.name"],
        "boolean": [".spec.on", ".spec.size"],
        "date": [".spec.since", ".spec.until", ".metadata.creationTimestamp", ".spec.size"],
    }
    columns = tuple(
        {"name": f"{type_} {path}", "type": type_, "jsonPath": path, "priority": index % 2}
        for type_ in paths
        for index, path in enumerate(paths[type_])
    )
    things = Resource(f"{world.namespace}.example.com", "v1", "things")
    version = {"name": "v1", "served": True, "storage": True, "additionalPrinterColumns": columns}
    version["schema"] = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    definition = {"group": things.group, "scope": "Namespaced", "versions": [version]}
    definition["names"] = {"plural": "things", "kind": "Thing"}
    spec = {"size": 3, "share": 2.5, "on": False, "since": LONG_AGO, "until": "2999-01-01T00:00:00+02:00"}
    spec["conditions"] = [{"type": "Ready", "status": "True"}, {"type": "Synced", "tries": 2}]

    async def create_full():
        with contextlib.suppress(NotServed):
            labels = {"example.com/tier": "gold"}
            return await world.apply(things, "Thing", "full", metadata={"labels": labels}, spec=spec)

    await world.kube.create(CRDS, {"metadata": {"name": str(things)}, "spec": definition})
    try:
        await eventually(create_full)
        await world.apply(things, "Thing", "empty")
        assert await compare_with_server(world, things, columns) == []
    finally:
        await world.kube.call("DELETE", CRDS.path(name=str(things)))

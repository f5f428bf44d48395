"""search with real kubectl and the hub's reviews, on an inventory that these tests only read."""

import asyncio
import contextlib
import json

import pytest
import yaml

from sandfleet.inventory.store import Inventory
from tests.support.backends import DATABASES, empty_database
from tests.support.inventories import (
    CONFIG_MAP,
    DEPLOYMENT,
    NODE,
    POD,
    REPLICA_SET,
    closing,
    fill,
    resource_type,
    thing,
)
from tests.support.searching import BASE, FLEET, Searcher, account_with, grant_rule
from tests.support.waiting import eventually_equal

LABEL = "search.clusterpedia.io"
PODS, CONFIG_MAPS = f"{FLEET}/api/v1/pods", f"{FLEET}/api/v1/configmaps"
ALL_PODS = ["east/shared", "east/web-1-a", "east/job", "hub/shared"]
COLUMNS = ({"name": "Size", "type": "integer", "jsonPath": ".spec.size"},)
WIDGET, OLD_WIDGET = (
    resource_type("example.io", version, "Widget", custom=True, columns=COLUMNS)
    for version in ("v1", "v1beta1")
)


def pod(name, namespace="default", *, day=1, node="n1", **more):
    spec = {"nodeName": node, "containers": [{"name": "main", "image": f"{name}:1"}]}
    created = {"creationTimestamp": f"2025-01-0{day}T00:00:00Z"}
    return thing(name, namespace, metadata=created, spec=spec, status={"phase": "Running"}, **more)


async def populate(url):
    async with closing(Inventory(url)) as inventory:
        await inventory.migrate()
        web = pod("web-1-a", day=3, node="n2", owner="web-1", labels={"app": "web"})
        for cluster, type_, objects in (
            ("east", POD, [web, pod("shared"), pod("job", "work", day=2)]),
            ("hub", POD, [pod("shared", day=4)]),
            ("east", REPLICA_SET, [thing("web-1", owner="web")]),
            ("east", DEPLOYMENT, [thing("web")]),
            ("east", NODE, [thing("n1", "")]),
            ("east", CONFIG_MAP, [thing(f"{i:04}") for i in range(700)]),
            ("west", CONFIG_MAP, [thing(f"{i:04}") for i in range(500)]),
            ("east", WIDGET, [thing("new", spec={"size": 7})]),
            ("east", OLD_WIDGET, [thing("new", spec={"size": 7})]),
            ("west", OLD_WIDGET, [thing("old", spec={"size": 3})]),
        ):
            await fill(inventory, cluster, type_, objects)


@pytest.fixture(scope="module", params=DATABASES)
def replica(request, simulated_stack, tmp_path_factory):
    with contextlib.ExitStack() as cleanup:
        url = f"sqlite:///{tmp_path_factory.mktemp('search')}/inventory.db"
        if request.param == "postgresql":
            url = cleanup.enter_context(empty_database(request.getfixturevalue("postgres_server")))
        asyncio.run(populate(url))
        stack, _ = simulated_stack
        cleanup.callback(stack.stop, "search-2")
        stack.start("search-2", {"SANDFLEET_DATABASE_URL": url})
        yield "search-2"


@pytest.fixture
def search(world, replica):
    return Searcher(world, replica)


def cells(table):
    return [line.split() for line in table.splitlines()]


async def test_kubectl_lists_the_fleet(search):
    wide, everything, widgets, resources, as_yaml, config_maps, first, west = await asyncio.gather(
        search.kubectl("get", "po", "-A", "-o", "wide"),
        search.kubectl("get", "all", "-o", "name"),
        search.kubectl("get", "widgets"),
        search.kubectl("api-resources"),
        search.kubectl("get", "pods", "-l", "app=web", "--field-selector", "spec.nodeName=n2", "-o", "yaml"),
        search.kubectl("get", "cm", "--no-headers"),
        search.kubectl("get", "cm", "--no-headers", "-l", f"{LABEL}/limit=600,{LABEL}/offset=200"),
        search.kubectl("api-resources", "-o", "name", path=f"{FLEET}/clusters/west"),
    )
    header, *rows = cells(wide)
    assert header[:5] == ["NAMESPACE", "CLUSTER", "NAME", "READY", "STATUS"] and "NODE" in header
    assert [f"{row[1]}/{row[2]}" for row in rows] == ALL_PODS
    assert everything.split() == ["pod/shared", "pod/web-1-a", "pod/shared", "deployment.apps/web"]
    assert cells(widgets) == [["CLUSTER", "NAME", "SIZE"], ["east", "new", "7"]]
    assert ["deployments", "deploy", "apps/v1", "true", "Deployment"] in cells(resources)
    assert [item["spec"]["nodeName"] for item in yaml.safe_load(as_yaml)["items"]] == ["n2"]
    keys = [[cluster, f"{i:04}"] for cluster, count in (("east", 700), ("west", 500)) for i in range(count)]
    assert [row[:2] for row in cells(config_maps)] == keys
    assert [row[:2] for row in cells(first)] == keys[200:800]
    assert west.split() == ["configmaps", "widgets.example.io"]


async def test_kubectl_gets_by_name_and_is_told_what_search_cannot_do(search):
    only, node, described, chosen, several, missing, delete, collection = await asyncio.gather(
        search.kubectl("get", "pod", "web-1-a"),
        search.kubectl("get", "node", "n1", "-o", "name"),
        search.kubectl("describe", "pod", "web-1-a"),
        search.kubectl("get", "pod", "shared", "-o", "json", path=f"{FLEET}/clusters/hub"),
        search.kubectl("get", "pod", "shared", expect=1),
        search.kubectl("get", "pod", "nothing", "-n", "work", expect=1),
        search.kubectl("delete", "pod", "web-1-a", expect=1),
        search.kubectl("get", "collectionresources", "workloads", path=""),
    )
    assert cells(only)[1][:2] == ["east", "web-1-a"]
    assert node == "node/n1\n"
    assert "web-1-a:1" in described
    assert json.loads(chosen)["metadata"]["creationTimestamp"] == "2025-01-04T00:00:00Z"
    assert "(BadRequest)" in several and "several clusters: east, hub." in several
    assert 'pods "nothing" not found' in missing
    assert "(MethodNotAllowed)" in delete
    assert cells(collection)[1][:6] == ["east", "apps", "v1", "Deployment", "default", "web"]


async def test_every_filter_works_as_a_label_and_as_a_parameter(search):
    shared, web, job, on_hub = ALL_PODS
    for labels, parameters, wanted in (
        ("clusters=hub", {"clusters": "hub"}, [on_hub]),
        ("clusters notin (hub,west)", {"clusters": "east"}, [shared, web, job]),
        ("namespaces!=default", {"namespaces": "work,other"}, [job]),
        ("names in (job,shared)", {"names": "job,shared"}, [shared, job, on_hub]),
        (
            "since=2025-01-02;before=1735948800",
            {"since": "2025-01-02 00:00:00", "before": "2025-01-04"},
            [web, job],
        ),
        (
            "orderby in (name_desc,cluster_desc)",
            {"orderby": "name desc,cluster desc"},
            [web, on_hub, shared, job],
        ),
        ("orderby=created_at;offset=2", {"orderby": "created_at", "continue": "2"}, [web, on_hub]),
        ("clusters=east;owner-uid=uid-web-1", {"clusters": "east", "ownerUID": "uid-web-1"}, [web]),
        (
            "clusters=east;owner-name=web;owner-gr=deployments.apps;owner-seniority=1",
            {"clusters": "east", "ownerName": "web", "ownerGR": "deployments.apps", "ownerSeniority": "1"},
            [web],
        ),
    ):
        selector = ",".join(f"{LABEL}/{term}" for term in labels.split(";"))
        assert (await search.ask(PODS, labelSelector=selector)).keys == wanted, selector
        assert (await search.ask(PODS, **parameters)).keys == wanted, parameters

    fuzzy = "internalstorage.clusterpedia.io/fuzzy-name in (b,-)"
    assert (await search.ask(PODS, labelSelector=fuzzy)).keys == [web]
    assert (await search.ask(PODS, fieldSelector="spec.containers[].image in (job:1)")).keys == [job]
    assert (await search.ask(PODS, clusters="hub", labelSelector=f"{LABEL}/clusters=east")).keys == [on_hub]
    overridden = await search.ask(
        f"{FLEET}/clusters/east/api/v1/namespaces/work/pods", clusters="hub", namespaces="x"
    )
    assert (overridden.keys, len(overridden.warnings)) == ([job], 2)
    lacking = await search.ask(PODS, clusters="west")
    assert (lacking.keys, lacking.warnings) == ([], ['299 - "cluster west does not sync pods"'])


async def test_paging_says_what_is_left(search):
    first = await search.ask(PODS, limit=3, withRemainingCount="true")
    token = {"continue": first.body["metadata"]["continue"]}
    version = {"resourceVersion": first.body["metadata"]["resourceVersion"]}
    last = await search.ask(PODS, limit=3, withRemainingCount="true", **token)
    assert (first.body["metadata"]["remainingItemCount"], first.keys + last.keys) == (1, ALL_PODS)
    assert last.body["metadata"] == version | {"remainingItemCount": 0}
    assert (await search.ask(PODS, limit=4)).body["metadata"] == version
    assert (
        await search.status(PODS, orderby="name", **token) == await search.status(CONFIG_MAPS, **token) == 400
    )

    assert (await search.ask(PODS, labelSelector=f"{LABEL}/limit=3")).body["metadata"] == version
    selector = f"{LABEL}/limit=3,{LABEL}/with-continue=true"
    token = {"continue": (await search.ask(PODS, labelSelector=selector)).body["metadata"]["continue"]}
    assert (await search.ask(PODS, labelSelector=selector, **token)).keys == ALL_PODS[3:]
    withheld = await search.ask(PODS, limit=3, withContinue="false")
    assert withheld.body["metadata"] == version and "more objects match" in withheld.warnings[0]


async def test_metadata_alone_can_be_asked_for(search):
    def accept(kind):
        return {
            "Accept": f"application/vnd.kubernetes.protobuf,application/json;as={kind};g=meta.k8s.io;v=v1"
        }

    partial = (await search.ask(PODS, headers=accept("PartialObjectMetadataList"))).body
    one = (await search.ask(f"{FLEET}/api/v1/nodes/n1", headers=accept("PartialObjectMetadata"))).body
    plain = (await search.ask(PODS, onlyMetadata="true")).body
    assert (partial["kind"], plain["kind"]) == ("PartialObjectMetadataList", "PodList")
    for obj in (one, partial["items"][0], plain["items"][0]):
        assert obj.keys() == {"apiVersion", "kind", "metadata"}
    assert one["kind"] == partial["items"][0]["kind"] == "PartialObjectMetadata"
    assert await search.status(PODS, headers={"Accept": "application/yaml"}) == 406


async def test_collections_mix_kinds_and_hold_each_object_once(search):
    path = f"{BASE}/collectionresources"
    listed = (await search.ask(path)).body["items"]
    assert [item["metadata"]["name"] for item in listed] == ["any", "kuberesources", "workloads"]
    widgets = await search.ask(f"{path}/any", groups="example.io")
    assert widgets.keys == ["east/new", "west/old"]
    assert [type_["version"] for type_ in widgets.body["resourceTypes"]] == ["v1", "v1beta1"]
    assert (await search.ask(f"{path}/kuberesources", names="new,n1,web")).keys == ["east/n1", "east/web"]
    owned = await search.ask(f"{path}/any", groups="*", clusters="east", ownerName="web")
    assert owned.keys == ["east/web-1"]

    asked = {
        "groups": "apps/v1",
        "resources": "/pods",
        "orderby": "name",
        "limit": 4,
        "withRemainingCount": 1,
    }
    first = await search.ask(f"{path}/any", **asked)
    last = await search.ask(f"{path}/any", **asked, **{"continue": first.body["continue"]})
    assert (first.body["remainingItemCount"], last.keys) == (2, ["east/web-1", "east/web-1-a"])


async def test_bad_input_gets_a_status_that_names_it(search):
    injection = "name; DROP TABLE inventory_objects"
    for path, parameters, status, named in (
        (PODS, {"labelSelector": "a in (b"}, 400, "a in (b"),
        (PODS, {"fieldSelector": "spec..x=1"}, 400, "spec..x"),
        (PODS, {"orderby": injection}, 400, injection),
        (PODS, {"clusters": "east,north"}, 400, "north"),
        (PODS, {"ownerName": "web"}, 400, "exactly one cluster"),
        (PODS, {"clusters": "east", "ownerName": "web", "ownerGR": "jobs.batch"}, 400, "jobs.batch"),
        (PODS, {"continue": "é"}, 400, "continue"),
        (PODS, {"whereSQL": "1=1"}, 400, "raw SQL"),
        (PODS, {"injectEvents": "true"}, 400, "event injection"),
        (PODS, {"headers": {"x-clusterpedia-forward": "true"}}, 400, "forwarding"),
        (PODS, {"headers": {"Impersonate-User": "other"}}, 400, "impersonation"),
        (f"{PODS}?names=a&names=b", {}, 400, "twice"),
        (f"{PODS}/job", {}, 400, "namespace"),
        (f"{FLEET}/clusters/north/api", {}, 400, "north"),
        (f"{FLEET}/clusters/north/api/v1/pods", {}, 400, "north"),
        (f"{FLEET}/clusters/west/api/v1/pods", {}, 404, "west does not sync"),
        (f"{FLEET}/api/v1/namespaces/work/pods/job/log", {}, 404, "subresources"),
        (f"{FLEET}/api/v1/namespaces/work/pods/%00%ff%0d%0a", {}, 404, "not found"),
        (f"{FLEET}/api/v1/watch/pods", {"orderby": "name"}, 400, "cannot honour orderby"),
        (PODS, {"watch": 1, "clusters": "east", "ownerName": "web"}, 400, "cannot honour owner-name"),
        (PODS, {"watch": 1, "labelSelector": f"{LABEL}/limit=3"}, 400, "cannot honour the label limit"),
        (PODS, {"watch": 1, "resourceVersion": "x1"}, 400, "x1"),
        (PODS, {"watch": 1, "timeoutSeconds": "-1"}, 400, "timeoutSeconds"),
        (f"{BASE}/collectionresources/workloads", {"watch": 1}, 405, "no collection"),
        (f"{BASE}/collectionresources/any", {}, 400, "groups or resources"),
        (f"{BASE}/collectionresources/any", {"resources": "apps/nothings"}, 400, "apps/nothings"),
        (f"{BASE}/collectionresources/other", {}, 404, "other"),
    ):
        answer = await search.ask(path, **parameters)
        assert (answer.status, named in answer.body.get("message", "")) == (status, True), answer
    for text in ("' OR 1=1 --", "%", "\0"):
        assert (await search.ask(PODS, names=text)).keys == []
        assert (await search.ask(PODS, fieldSelector=f'spec["{text}"]=1')).keys == []
    assert await search.world.metric("search-2", "sandfleet_search_requests_total", verb="list", status="400")


async def test_the_hub_decides_who_may_read(search, world):
    async def account(name, *rules):
        rules = [{"apiGroups": ["clusterpedia.io"], "verbs": ["get", "list"], **rule} for rule in rules]
        return await account_with(world, name, *rules)

    east, hub = (f"{FLEET}/clusters/{name}/api/v1/pods" for name in ("east", "hub"))
    paths = (PODS, east, hub, f"{BASE}/collectionresources/workloads", "/version")
    one_cluster = await account("east", {"resources": ["resources/east"], "resourceNames": ["clusters"]})
    for headers, wanted in (
        ({"Authorization": ""}, [401] * 5),
        ({"Authorization": "Bearer wrong-token"}, [401] * 5),
        (await account("nobody"), [403, 403, 403, 403, 200]),
        (await account("star", {"resources": ["*"]}), [200] * 5),
        (await account("plain", {"resources": ["resources"]}), [200, 200, 200, 403, 200]),
        (await account("mixed", {"resources": ["collectionresources"]}), [403, 403, 403, 200, 200]),
        (one_cluster, [403, 200, 403, 403, 200]),
    ):

        async def statuses(headers=headers):
            return [await search.status(path, headers=headers) for path in paths]

        await eventually_equal(statuses, wanted)

    assert (await search.ask(east, headers=one_cluster, clusters="hub")).keys == ALL_PODS[:3]
    assert await search.status(f"{FLEET}/clusters/east/../hub/api/v1/pods", headers=one_cluster) == 404
    assert '"resources/hub" named "clusters"' in (await search.ask(hub, headers=one_cluster)).body["message"]
    log = world.stack.log_path("search-2").read_text()
    assert "wrong-token" not in log and one_cluster["Authorization"].split()[1] not in log


async def test_a_grant_shows_its_clusters_and_namespaces_and_no_others(search, world):
    shared, web, job, on_hub = ALL_PODS
    team = await account_with(world, "team", grant_rule(["east"], ["work"]), grant_rule(["hub"]))
    default = await account_with(world, "default-only", grant_rule(["*"], ["default"]))
    local = await account_with(world, "local", grant_rule(["*"]), namespace=world.namespace)
    for headers in (team, default):
        await eventually_equal(lambda headers=headers: search.status(PODS, headers=headers), 200)

    async def ask(path, **parameters):
        return await search.ask(path, headers=team, **parameters)

    assert await search.status(PODS, headers=local) == 403
    assert (await search.ask(PODS, headers=default)).keys == [shared, web, on_hub]
    first = await ask(PODS, limit=1, withRemainingCount="true")
    assert (first.keys, first.body["metadata"]["remainingItemCount"]) == ([job], 1)
    of_admin = (await search.ask(PODS, limit=1)).body["metadata"]["continue"]
    assert (await ask(PODS, **{"continue": of_admin})).keys == [job, on_hub]
    assert (await ask(PODS, **{"continue": "1"})).keys == [on_hub]
    assert (await ask(PODS, namespaces="default")).keys == [on_hub]
    assert (await ask(PODS, labelSelector="app=web")).keys == []
    assert (await ask(PODS, clusters="east", ownerUID="uid-web-1")).keys == []
    everything = await ask(f"{BASE}/collectionresources/any", groups="*", withRemainingCount="true")
    assert (everything.keys, everything.body["remainingItemCount"]) == ([job, on_hub], 0)
    assert "Node" not in str(everything.body) and "nodes" not in str((await ask(f"{FLEET}/api/v1")).body)
    # For the administrator this is a 400 that names east.
    got = await ask(f"{FLEET}/api/v1/namespaces/default/pods/shared")
    assert got.body["metadata"]["creationTimestamp"] == "2025-01-04T00:00:00Z"
    widgets = f"{FLEET}/apis/example.io/v1/widgets"
    assert "west" in (await search.ask(widgets)).warnings[0] and (await ask(widgets)).warnings == []

    for path, parameters, status, named in (
        (f"{FLEET}/api/v1/namespaces/default/pods/web-1-a", {}, 404, "not found"),
        (f"{FLEET}/api/v1/nodes", {}, 404, "as far as you are granted"),
        (f"{FLEET}/clusters/east/api/v1/namespaces/default/pods", {}, 403, 'the namespace "default"'),
        *((PODS, {"clusters": name}, 400, f'no cluster named "{name}"') for name in ("west", "north")),
        *((f"{FLEET}/clusters/{name}/api", {}, 403, f'the cluster "{name}"') for name in ("west", "north")),
    ):
        answer = await ask(path, **parameters)
        assert (answer.status, named in answer.body.get("message", "")) == (status, True), answer
    token = team["Authorization"].split()[1]
    listed = await search.kubectl("get", "pods", "-A", "--no-headers", f"--token={token}")
    assert [f"{row[1]}/{row[2]}" for row in cells(listed)] == [job, on_hub]
    assert token not in world.stack.log_path("search-2").read_text()


async def test_kubectl_finds_collections_from_its_context_and_hears_why_discovery_fails(search):
    table, raw, refusal = await asyncio.gather(
        search.kubectl("get", "collectionresources", "workloads"),
        search.kubectl("get", "--raw", f"{BASE}/collectionresources/any?groups=apps&names=web"),
        search.kubectl("get", "pods", path=f"{FLEET}/clusters/nope", expect=1),
    )
    assert ("Deployment" in table, '"kind":"CollectionResource"' in raw) == (True, True)
    assert 'there is no cluster named "nope"' in refusal

"""`sandfleet search` against the search service."""

import asyncio
import json

import pytest

from sandfleet.client.search import SearchApi, SearchError, entries
from sandfleet.kube import Resource
from tests.support.waiting import eventually_equal
from tests.support.world import pod_template

DEPLOYMENTS = Resource("apps", "v1", "deployments")


async def search(fleet, *arguments, expect=0):
    return await fleet.outputs("sandfleet", "search", *arguments, expect=expect)


def cells(table, *headings):
    first, *lines = (line.split() for line in table.splitlines())
    return [tuple(line[first.index(heading)] for heading in headings) for line in lines]


async def test_search_filters_sorts_and_prints_in_each_format(fleet, clusters):
    await clusters.put("web-a", "web-b", "other")
    await clusters.put("web-c", member="member-2")
    labels = {"app": fleet.namespace}
    spec = {
        "selector": {"matchLabels": labels},
        "template": pod_template() | {"metadata": {"labels": labels}},
    }
    metadata = {"name": "web", "namespace": fleet.namespace}
    for member in fleet.members.values():
        await member.create(DEPLOYMENTS, {"metadata": metadata, "spec": spec})
    await clusters.wait_until_found({"web-a": "1", "web-b": "1", "other": "1"}, "member-1")
    await clusters.wait_until_found({"web-c": "1"}, "member-2")

    async def stored(resource):
        return len((await clusters.search.call("GET", resource.path(fleet.namespace)))["items"])

    for resource in (DEPLOYMENTS, Resource("apps", "v1", "replicasets"), Resource("", "v1", "pods")):
        await eventually_equal(lambda resource=resource: stored(resource), 2)
    mine = ("-n", fleet.namespace)

    top, named, owned, mixed, typo, refused = await asyncio.gather(
        search(
            fleet, "cm", *mine, "--contains", "web-", "--since", "1h", "--sort-by", "-name", "--limit", "2"
        ),
        search(fleet, "ConfigMap", "web-a", "web-c", *mine, "--cluster", "hub,member-2", "-o", "json"),
        search(fleet, "po", "--owned-by", "deploy/web", "-l", f"app={fleet.namespace}", "-o", "wide"),
        search(fleet, "workloads", *mine, "--before", "2999-01-01", "-o", "name"),
        search(fleet, "deploymnets", expect=1),
        search(fleet, "pods", "--cluster", "west", "-o", "json", expect=1),
    )

    assert cells(top[0], "CLUSTER", "NAME") == [("member-2", "web-c"), ("member-1", "web-b")]
    assert "more objects match than --limit 2 shows" in top[1]
    assert [(obj["kind"], obj["metadata"]["name"]) for obj in json.loads(named[0])["items"]] == [
        ("ConfigMap", "web-c")
    ]
    assert cells(owned[0], "CLUSTER", "NAMESPACE") == [(member, fleet.namespace) for member in fleet.members]
    assert "NODE" in owned[0]
    assert mixed[0].split() == [f"{member}/{fleet.namespace}/deployment/web" for member in fleet.members]
    assert "Did you mean 'deployments'?" in typo[1]
    assert (refused[0], "west" in refused[1], "Traceback" in refused[1]) == ("", True, False)


async def test_search_follows_the_pages_of_resources_and_collections(fleet, clusters, monkeypatch):
    monkeypatch.setattr("sandfleet.client.search.PAGE_SIZE", 2)
    await clusters.put(*"abcde")
    await clusters.wait_until_found(dict.fromkeys("abcde", "1"), "member-1")
    api = await SearchApi.connect(str(fleet.stack.kubeconfig), "search", print)
    query = {"namespaces": fleet.namespace, "names": ",".join("abcde")}

    async def page_sizes(what, **options):
        target = await api.target(what, "")
        return [len(entries(page)) async for page in api.pages(target, query, **options)]

    try:
        for what in ("configmaps.v1", "cm,deployments.apps", "any"):
            assert await page_sizes(what, limit=None, as_table=True) == [2, 2, 1]
            assert await page_sizes(what, limit=3, as_table=False) == [2, 1]
    finally:
        await api.aclose()


async def test_a_context_that_leads_elsewhere_is_named_as_the_cause(fleet):
    api = await SearchApi.connect(str(fleet.stack.kubeconfig), "hub", print)
    try:
        for what in ("pods", "workloads"):
            with pytest.raises(SearchError, match="the search service"):
                await anext(api.pages(await api.target(what, ""), {}, limit=None, as_table=True))
    finally:
        await api.aclose()

"""One result from the several queries that a search by owner takes."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from sandfleet.client.search import SearchApi, SearchError, Target, continue_token, entries
from sandfleet.inventory.model import CLUSTER_ANNOTATION
from sandfleet.kube import Json

MAX_SENIORITY_TRIED = 3

Alternatives = list[dict[str, str]]
"""Queries, of which the first that finds anything counts."""


async def by_owner(
    api: SearchApi, query: dict[str, str], kind: str, name: str, seniority: int | None
) -> list[Alternatives]:
    """The service follows owners within one cluster, so each cluster that has the owner is asked in turn."""
    owner, *others = await api.resolve(kind)
    if others:
        raise SearchError(f"--owned-by takes one kind, and {kind!r} stands for several")
    where = {"names": name, "clusters": query["clusters"], "namespaces": query["namespaces"]}
    target = api.target_of(owner, "" if "," in query["namespaces"] else query["namespaces"])
    clusters = {
        obj["metadata"]["annotations"][CLUSTER_ANNOTATION]
        async for page in api.pages(target, where | {"onlyMetadata": "true"}, limit=None, as_table=False)
        for obj in entries(page)
    }
    if not clusters:
        raise SearchError(f"--owned-by: found no {owner.resource} named {name!r}")
    if len(clusters) > 1 and query["orderby"]:
        api.warn(f"{kind}/{name} is in {len(clusters)} clusters, and each is sorted on its own")
    query = query | {"ownerGR": str(owner.resource), "ownerName": name}
    generations = range(MAX_SENIORITY_TRIED + 1) if seniority is None else [seniority]
    return [
        [query | {"clusters": cluster, "ownerSeniority": str(generation)} for generation in generations]
        for cluster in sorted(clusters)
    ]


class Result:
    """The pages of several queries, joined and cut off at one limit."""

    def __init__(self, api: SearchApi, target: Target, limit: int | None, as_table: bool) -> None:
        self._api = api
        self._target = target
        self._limit = limit
        self._as_table = as_table
        self.count = 0
        self.is_cut = False
        """More objects match than the limit let through."""

    async def pages(self, parts: list[Alternatives]) -> AsyncIterator[Json]:
        for part in parts:
            if self.count == self._limit:
                async with contextlib.aclosing(self._pages_of(part, 1)) as beyond:
                    self.is_cut = self.is_cut or await anext(beyond, None) is not None
                continue
            async for page in self._pages_of(part, self._limit and self._limit - self.count):
                self.count += len(entries(page))
                self.is_cut = self.count == self._limit and bool(continue_token(page))
                yield page

    async def _pages_of(self, part: Alternatives, limit: int | None) -> AsyncGenerator[Json]:
        has_found = False
        for query in part:
            async for page in self._api.pages(self._target, query, limit=limit, as_table=self._as_table):
                if entries(page):
                    has_found = True
                    yield page
            if has_found:
                return

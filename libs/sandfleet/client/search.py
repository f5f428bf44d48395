"""The search service's client: finds the service, resolves resource names and fetches pages."""

import asyncio
import contextlib
import dataclasses
import difflib
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from dataclasses import dataclass

from sandfleet.kube import Json, Kube, NotServed, Resource
from sandfleet.kube.client import LIST_TIMEOUT, PAGE_SIZE
from sandfleet.kube.credentials import load_credentials

API = "/apis/clusterpedia.io/v1beta1"
# With the parameters that each needs.
COLLECTIONS: dict[str, dict[str, str]] = {"workloads": {}, "kuberesources": {}, "any": {"groups": "*"}}
AS_TABLE = "application/json;as=Table;g=meta.k8s.io;v=v1"
MAX_DISCOVERY_CALLS_AT_ONCE = 8


class SearchError(Exception):
    """The search cannot be made as it was asked for."""


@dataclass(frozen=True)
class Target:
    """What to list."""

    path: str
    query: dict[str, str]
    lacks_namespace_column: bool = False


@dataclass(frozen=True)
class Served:
    """A resource as discovery describes it."""

    resource: Resource
    namespaced: bool
    names: tuple[str, ...]
    categories: tuple[str, ...]

    def spellings(self) -> list[str]:
        group, version = self.resource.group, self.resource.version
        suffixes = ("", f".{group}", f".{version}.{group}") if group else ("", f".{version}")
        return [name + suffix for name in self.names for suffix in suffixes]


class SearchApi:
    def __init__(self, kube: Kube, server: str, cluster: str, warn: Callable[[str], None]) -> None:
        self._kube = kube
        self.warn = warn
        self._server = server
        self._cluster = cluster
        """The one that the context is for, if any."""
        self._resources = f"{API}/resources/clusters/{cluster}" if cluster else f"{API}/resources"
        self._served: list[Served] | None = None

    @classmethod
    async def connect(cls, kubeconfig: str | None, context: str, warn: Callable[[str], None]) -> "SearchApi":
        credentials = await load_credentials(kubeconfig, context)
        # The context's URL leads to the resources, and collections lie beside them.
        server, _, below = credentials.server.partition(f"{API}/resources")
        at_root = dataclasses.replace(credentials, server=server)
        kube = Kube(at_root, (kubeconfig, context), "sandfleet", on_warning=warn)
        return cls(kube, server, below.removeprefix("/clusters/"), warn)

    async def aclose(self) -> None:
        await self._kube.close()

    async def target(self, what: str, namespace: str) -> Target:
        """For a collection, a resource, a category, or several with commas between them."""
        if what in COLLECTIONS:
            return self._collection(what, COLLECTIONS[what])
        found = [served for name in what.split(",") for served in await self.resolve(name)]
        if len(found) > 1:
            resources = (f"{served.resource.group}/{served.resource.plural}" for served in found)
            return self._collection("any", {"resources": ",".join(dict.fromkeys(resources))})
        self._warn_of_other_versions(what.lower(), found[0].resource)
        return self.target_of(found[0], namespace)

    def target_of(self, served: Served, namespace: str) -> Target:
        resource, namespaced = served.resource, served.namespaced
        path = self._resources + resource.path(namespace if namespaced else "")
        # As kubectl does, leave a namespace out of account for what has none.
        return Target(path, {} if namespaced else {"namespaces": ""}, namespaced and not namespace)

    async def resolve(self, name: str) -> list[Served]:
        """One resource, the first in discovery's order as for kubectl, or all of a category."""
        served = self._served = self._served or await self._discover()
        name = name.lower()
        if named := [each for each in served if name in each.spellings()]:
            return named[:1]
        if category := _one_version_each(each for each in served if name in each.categories):
            return category
        known = [*COLLECTIONS, *(spelling for each in served for spelling in each.spellings())]
        if close := difflib.get_close_matches(name, known, n=1, cutoff=0.7):
            raise SearchError(f"the inventory has no resource {name!r}. Did you mean {close[0]!r}?")
        held = ", ".join(sorted({str(each.resource) for each in served})) or "none yet"
        raise SearchError(f"the inventory has no resource {name!r}. It has: {held}")

    async def pages(
        self, target: Target, query: dict[str, str], *, limit: int | None, as_table: bool
    ) -> AsyncGenerator[Json]:
        """Up to `limit` objects. The last page has a `continue_token` if there are more."""
        query = query | target.query | {"withContinue": "true"}
        while limit is None or limit > 0:
            with self._expecting_search():
                page = await self._kube.call(
                    "GET",
                    target.path,
                    query=query | {"limit": str(min(limit or PAGE_SIZE, PAGE_SIZE))},
                    accept=AS_TABLE if as_table else "application/json",
                    timeout=LIST_TIMEOUT,
                )
            yield page
            token = continue_token(page)
            if not token:
                return
            if token == query.get("continue"):
                raise SearchError("the search service gave the same page twice")
            query["continue"] = token
            limit = limit and limit - len(entries(page))

    def _warn_of_other_versions(self, name: str, chosen: Resource) -> None:
        """The inventory converts nothing, so a cluster that syncs only another version is left out."""
        for other in (each.resource for each in self._served or () if name in each.spellings()):
            if other != chosen and str(other) == str(chosen):
                spelling = f"{other.plural}.{other.version}.{other.group}"
                self.warn(f"this is {chosen} in version {chosen.version}; there is also {spelling}")

    def _collection(self, name: str, query: dict[str, str]) -> Target:
        of_context = {"clusters": self._cluster} if self._cluster else {}
        return Target(f"{API}/collectionresources/{name}", query | of_context)

    @contextlib.contextmanager
    def _expecting_search(self) -> Iterator[None]:
        try:
            yield
        except NotServed as error:
            raise SearchError(f"{error}. Is {self._server} the search service? See --context") from None

    async def _discover(self) -> list[Served]:
        turns = asyncio.Semaphore(MAX_DISCOVERY_CALLS_AT_ONCE)

        async def served_in(group: str, version: str) -> list[Served]:
            path = Resource(group, version, "").path()
            try:
                async with turns:
                    listed = await self._kube.call("GET", self._resources + path)
            except NotServed:  # Its last resource has gone since.
                return []
            return [_served(group, version, e) for e in listed["resources"] or () if "/" not in e["name"]]

        with self._expecting_search():
            groups = (await self._kube.call("GET", f"{self._resources}/apis"))["groups"] or ()
        versions = [("", "v1")] + [
            (group["name"], entry["version"])
            for group in groups
            for entry in (group["preferredVersion"], *group["versions"])
        ]
        found = await asyncio.gather(*(served_in(*version) for version in dict.fromkeys(versions)))
        return [served for of_version in found for served in of_version]


def entries(page: Json) -> list[Json]:
    return page.get("rows") or page.get("items") or []


def continue_token(page: Json) -> str:
    """Returns the token for the next page, which a collection has at its top level."""
    return str(page.get("continue") or (page.get("metadata") or {}).get("continue") or "")


def _served(group: str, version: str, entry: Json) -> Served:
    names = (
        entry["name"],
        entry.get("singularName"),
        entry["kind"].lower(),
        *(entry.get("shortNames") or ()),
    )
    return Served(
        Resource(group, version, entry["name"]),
        entry["namespaced"],
        tuple(filter(None, names)),
        tuple(entry.get("categories") or ()),
    )


def _one_version_each(served: Iterable[Served]) -> list[Served]:
    first: dict[str, Served] = {}
    for each in served:
        first.setdefault(str(each.resource), each)
    return list(first.values())

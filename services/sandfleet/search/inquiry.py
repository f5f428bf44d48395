"""One request for objects, from its options to the body of its reply."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from sandfleet.inventory.model import CLUSTER_ANNOTATION, ResourceType, Source
from sandfleet.inventory.query import NAME, NAMESPACE, Cursor, FieldTest, Operator, Owner, Query
from sandfleet.inventory.rows import load
from sandfleet.kube import Json
from sandfleet.kube.resource import NAMESPACES
from sandfleet.search.collection import described, sources_in
from sandfleet.search.events import EventWriter
from sandfleet.search.fleet import Fleet
from sandfleet.search.options import parse_options
from sandfleet.search.paths import BASE, Objects
from sandfleet.search.rendering import Renderer
from sandfleet.search.result_warnings import freshness_warnings
from sandfleet.search.status import BadRequest, NotInCatalog, Refusal, quoted
from sandfleet.search.tokens import Progress, progress_of, token_for
from sandfleet.search.versions import version_text
from sandfleet.search.watch_request import WatchRequest, parse_watch_options

if TYPE_CHECKING:
    from sandfleet.inventory.reader import InventoryReader

MAX_PAGE_BYTES = 16 << 20
MAX_PAGE_OBJECTS = 50_000
MAX_CLUSTERS_NAMED = 10
RENDER_IN_PLACE_BYTES = 256 << 10


class Inquiry:
    """Answers one request for objects or for a collection."""

    def __init__(
        self,
        reader: "InventoryReader",
        fleet: Fleet,
        parameters: Mapping[str, str],
        accept: str,
        warnings: list[str],
    ) -> None:
        """`warnings` is added to, also if the request is then refused."""
        self._reader = reader
        self._fleet = fleet
        self._parameters = parameters
        self._options = parse_options(parameters)
        self._renderer = Renderer.of(accept, parameters, only_metadata=self._options.only_metadata)
        self._warnings = warnings

    async def objects(self, target: Objects) -> bytes:
        type_, sources, clusters = self._scope(target)
        if target.name:
            return self._renderer.one(type_, await self._get(target, target.name, sources, clusters))
        query = self._query(sources, clusters, target.namespace)
        subject = f"{target.resource.version}/{target.resource}"
        bodies, paging = await self._page(query, subject, with_version=True)
        return await self._rendered(bodies, lambda: self._renderer.listing(type_, bodies, paging))

    def watch(self, target: Objects) -> WatchRequest:
        options = parse_watch_options(self._parameters, self._options)
        type_, _, clusters = self._scope(target)
        if not self._fleet.head:
            raise NotInCatalog(503, "the inventory has no change log yet; cluster-synchro makes it")
        named = [FieldTest(NAME, Operator.IN, (target.name,))] if target.name else []
        filters = self._query([], clusters, target.namespace, *named)
        only = filters.owner.cluster if filters.owner else target.cluster
        return WatchRequest(
            resource=target.resource,
            clusters=[(Operator.IN, (only,))] if only else self._options.clusters,
            filters=filters,
            grant=self._fleet.grant,
            options=options,
            writer=EventWriter(self._renderer, type_),
        )

    def _scope(self, target: Objects) -> tuple[ResourceType, list[Source], set[str]]:
        clusters = self._clusters(target.cluster)
        synced = [s for s in self._fleet.sources_of(target.resource) if target.cluster in (None, s.cluster)]
        sources = self._in_scope(synced, clusters)
        if not synced:
            raise _not_synced(target, is_limited=not self._fleet.grant.is_everything)
        versions = self._fleet.versions_of(target.resource)
        self._warnings += [
            f"cluster {name} is left out: it syncs {target.resource} only in {', '.join(versions[name])}"
            for name in sorted(clusters & versions.keys())
            if target.resource.version not in versions[name]
        ]
        if not target.cluster and any(how is Operator.IN for how, _ in self._options.clusters):
            lacking = sorted(clusters - versions.keys())
            self._warnings += [f"cluster {name} does not sync {target.resource}" for name in lacking]
        if target.namespace and not any(source.type.namespaced for source in synced):
            raise Refusal(404, f"{target.resource} are in no namespace")
        return (sources or synced)[0].type, sources, clusters

    async def collection(self, name: str) -> bytes:
        clusters = self._clusters(None)
        sources = self._in_scope(sources_in(name, self._parameters, self._fleet.sources), clusters)
        bodies, paging = await self._page(self._query(sources, clusters, None), name)
        head = described(name, sources)
        return await self._rendered(bodies, lambda: self._renderer.collection(head, bodies, paging))

    def _clusters(self, in_path: str | None) -> set[str]:
        if not in_path:
            return self._fleet.choose(self._options.clusters)
        only = [(Operator.IN, (in_path,))]
        if self._options.clusters not in ([], only):
            self._warnings.append(f"the cluster in the path, {in_path}, overrides the clusters filter")
        return self._fleet.choose(only)

    def _in_scope(self, sources: Sequence[Source], clusters: set[str]) -> list[Source]:
        sources = [source for source in sources if source.cluster in clusters]
        records = (self._fleet.clusters[name] for name in sorted(clusters))
        self._warnings += freshness_warnings(records, sources, time.time())
        return sources

    def _query(
        self, sources: Sequence[Source], clusters: set[str], namespace: str | None, *also: FieldTest
    ) -> Query:
        options = self._options
        namespaces = (FieldTest(NAMESPACE, Operator.IN, (namespace,)),) if namespace else options.namespaces
        if options.namespaces not in ((), namespaces):
            note = f"the namespace in the path, {namespace}, overrides the namespaces filter; give kubectl -A"
            self._warnings.insert(0, note)
        return Query(
            sources=[(source.cluster, source.type.resource) for source in sources],
            granted=self._fleet.granted(source.cluster for source in sources),
            labels=options.labels,
            fields=(*namespaces, *options.fields, *also),
            name_parts=options.name_parts,
            excluded_name_parts=options.excluded_name_parts,
            since=options.since,
            before=options.before,
            owner=self._owner(clusters),
            order=options.order,
        )

    def _owner(self, clusters: set[str]) -> Owner | None:
        if not (asked := self._options.owner):
            return None
        if len(clusters) != 1:
            raise BadRequest("a search by owner needs exactly one cluster, in the path or in clusters")
        (cluster,) = clusters
        if asked.uid:
            return Owner(cluster=cluster, uid=asked.uid, seniority=asked.seniority)
        resources = tuple(
            source.type.resource
            for source in self._fleet.sources
            if source.cluster == cluster and asked.group_resource in ("", str(source.type.resource))
        )
        if asked.group_resource and not resources:
            raise NotInCatalog(
                400, f"owner-gr: cluster {cluster} does not sync {quoted(asked.group_resource)}"
            )
        return Owner(cluster=cluster, name=asked.name, resources=resources, seniority=asked.seniority)

    async def _get(self, target: Objects, name: str, sources: Sequence[Source], clusters: set[str]) -> str:
        named = [FieldTest(NAME, Operator.IN, (name,))]
        if not target.namespace:
            if sources and all(source.type.namespaced for source in sources):
                raise BadRequest(f"to get one of {target.resource} by name, give its namespace")
            named.append(FieldTest(NAMESPACE, Operator.IN, ("",)))
        query = self._query(sources, clusters, target.namespace, *named)
        page = await self._reader.page(query, Cursor(), limit=MAX_CLUSTERS_NAMED, max_bytes=MAX_PAGE_BYTES)
        if len(page.objects) > 1 or page.next:
            holders = [load(body)["metadata"]["annotations"][CLUSTER_ANNOTATION] for body in page.objects]
            raise BadRequest(
                f"{target.resource} {quoted(name)} is in several clusters: "
                f"{', '.join(holders)}{' and more' if page.next else ''}. "
                f"Use the server path /{'/'.join(BASE)}/resources/clusters/<cluster>, "
                "or list with -l search.clusterpedia.io/clusters=<cluster>,"
                "search.clusterpedia.io/names=<name>"
            )
        if not page.objects:
            details = {"name": name, "group": target.resource.group, "kind": target.resource.plural}
            raise Refusal(404, f"{target.resource} {quoted(name)} not found", details)
        return page.objects[0]

    async def _page(
        self, query: Query, subject: str, *, with_version: bool = False
    ) -> tuple[list[str], Json]:
        """The objects, and the reply's `resourceVersion`, `continue` and `remainingItemCount`."""
        options = self._options
        cursor, served, version = progress_of(options, subject)
        allowed = max(options.total - served, 1) if options.total else None
        page = await self._reader.page(
            query,
            cursor,
            limit=min(filter(None, (options.page_size, allowed, MAX_PAGE_OBJECTS))),
            max_bytes=MAX_PAGE_BYTES,
            count=options.with_remaining_count,
            catalog_head=self._fleet.head if with_version and not version else None,
        )
        if page.version:
            version = version_text(page.version, self._fleet.grant)
        paging: Json = {"resourceVersion": version} if version else {}
        if page.remaining is not None:
            paging["remainingItemCount"] = page.remaining
        elif options.with_remaining_count:
            self._warnings.insert(0, "the remaining objects could not be counted in time")
        has_total = len(page.objects) == allowed
        if not page.next or (has_total and not options.with_continue):
            return page.objects, paging
        if options.with_continue is False and len(page.objects) == options.page_size:
            self._warnings.insert(
                0, "more objects match, and with-continue=false withholds the token for them"
            )
            return page.objects, paging
        if not (options.page_size or options.with_continue or options.token):
            self._warnings.insert(
                0, "the result does not fit in one reply; its continue token leads to the rest"
            )
        served = 0 if has_total or not allowed else served + len(page.objects)
        progress = Progress(page.next, served, version)
        return page.objects, paging | {"continue": token_for(progress, options, subject)}

    async def _rendered(self, bodies: Sequence[str], render: Callable[[], bytes]) -> bytes:
        if self._renderer.parses and sum(map(len, bodies)) > RENDER_IN_PLACE_BYTES:
            return await asyncio.to_thread(render)
        return render()


def _not_synced(target: Objects, *, is_limited: bool) -> Refusal:
    who = f"cluster {target.cluster} does not sync" if target.cluster else "no cluster syncs"
    # When an object is missing kubectl looks for its namespace, and reports a 404 for that instead.
    code = 400 if target.resource == NAMESPACES and target.name else 404
    what = f"{quoted(str(target.resource))} in version {quoted(target.resource.version)}"
    return NotInCatalog(code, f"{who} {what}{', as far as you are granted' if is_limited else ''}")

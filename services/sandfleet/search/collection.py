"""Collections: which sources a query over several kinds reads."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from sandfleet.inventory.model import Source
from sandfleet.kube import Json, Resource
from sandfleet.search.fleet import version_rank
from sandfleet.search.paths import API_VERSION
from sandfleet.search.status import BadRequest, NotInCatalog, Refusal, quoted

NAMES = ("any", "kuberesources", "workloads")
MAX_PATTERNS = 100


class _Pattern(NamedTuple):
    """None stands for any."""

    group: str | None
    version: str | None = None
    plural: str | None = None

    def fits(self, resource: Resource) -> bool:
        return (
            self.group in (None, resource.group)
            and self.version in (None, resource.version)
            and self.plural in (None, resource.plural)
        )


_WORKLOADS = [_Pattern("apps", None, plural) for plural in ("deployments", "daemonsets", "statefulsets")]


def sources_in(name: str, parameters: Mapping[str, str], sources: Sequence[Source]) -> list[Source]:
    """One version of a resource for each cluster, so that no object comes twice."""
    if name not in NAMES:
        raise Refusal(404, f"there is no collection {quoted(name)}; there are {', '.join(NAMES)}")
    if name == "any":
        patterns = _patterns(parameters, {source.type.resource for source in sources})
    elif "groups" in parameters or "resources" in parameters:
        raise BadRequest(f"groups and resources are for the collection any, not {name}")
    elif name == "workloads":
        patterns = _WORKLOADS
    else:
        patterns, sources = [_Pattern(None)], [source for source in sources if not source.type.custom]
    fitting = {r for r in {source.type.resource for source in sources} if any(p.fits(r) for p in patterns)}
    preferred: dict[tuple[str, str, str], Source] = {}
    for source in sorted(sources, key=lambda source: version_rank(source.type.resource.version)):
        if (resource := source.type.resource) in fitting:
            preferred.setdefault((source.cluster, resource.group, resource.plural), source)
    return list(preferred.values())


def described(name: str, sources: Iterable[Source]) -> Json:
    """A CollectionResource without its items."""
    types = sorted({(*_parts(source.type.resource), source.type.kind) for source in sources})
    return {
        "apiVersion": API_VERSION,
        "kind": "CollectionResource",
        "metadata": {"name": name},
        "resourceTypes": [dict(zip(("group", "version", "resource", "kind"), t, strict=True)) for t in types],
    }


def overview(sources: Sequence[Source], *, as_table: bool) -> Json:
    items = [described(name, [] if name == "any" else sources_in(name, {}, sources)) for name in NAMES]
    if not as_table:
        return {"apiVersion": API_VERSION, "kind": "CollectionResourceList", "metadata": {}, "items": items}
    rows = []
    for item in items:
        resources = {f"{t['resource']}.{t['group']}".rstrip(".") for t in item["resourceTypes"]}
        name = item["metadata"]["name"]
        rows.append({"cells": [name, "*" if name == "any" else ",".join(sorted(resources))], "object": item})
    return {
        "apiVersion": "meta.k8s.io/v1",
        "kind": "Table",
        "metadata": {},
        "columnDefinitions": [
            {"name": "Name", "type": "string", "format": "name"},
            {"name": "Resources", "type": "string"},
        ],
        "rows": rows,
    }


def _patterns(parameters: Mapping[str, str], resources: set[Resource]) -> list[_Pattern]:
    groups = parameters["groups"].split(",") if "groups" in parameters else []
    named = parameters["resources"].split(",") if parameters.get("resources") else []
    if not 0 < len(groups) + len(named) <= MAX_PATTERNS:
        raise BadRequest(f"the collection any needs from 1 to {MAX_PATTERNS} groups or resources")
    patterns = [(text, _group(text)) for text in groups] + [(text, _resource(text)) for text in named]
    for text, pattern in patterns:
        if text != "*" and not any(map(pattern.fits, resources)):
            raise NotInCatalog(400, f"no cluster syncs {quoted(text) if text else 'the core group'}")
    return [pattern for _, pattern in patterns]


def _group(text: str) -> _Pattern:
    match text.strip().split("/"):
        case ["*"]:
            return _Pattern(None)
        case [group]:
            return _Pattern(group)
        case [group, version]:
            return _Pattern(group, version)
    raise BadRequest(f"groups: {quoted(text)} is not *, <group> or <group>/<version>")


def _resource(text: str) -> _Pattern:
    match text.strip().split("/"):
        case [group, plural]:
            return _Pattern(group, None, plural)
        case [group, version, plural]:
            return _Pattern(group, version, plural)
    raise BadRequest(
        f"resources: {quoted(text)} is not <group>[/<version>]/<resource>, as /pods or apps/deployments"
    )


def _parts(resource: Resource) -> tuple[str, str, str]:
    return resource.group, resource.version, resource.plural

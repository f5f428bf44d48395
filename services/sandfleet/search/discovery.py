"""The documents from which kubectl learns what it can ask for."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from sandfleet.inventory.model import ResourceType
from sandfleet.kube import Json, Resource
from sandfleet.search.fleet import version_rank
from sandfleet.search.paths import COLLECTIONS, GROUP, RESOURCES, VERSION, Segments
from sandfleet.search.status import NotInCatalog, quoted

OWN_TYPES = tuple(
    ResourceType(resource=Resource(GROUP, VERSION, plural), kind=kind, singular=singular, namespaced=False)
    for plural, kind, singular in (
        (COLLECTIONS, "CollectionResource", "collectionresource"),
        (RESOURCES, "Resources", ""),
    )
)
COLLECTION_TYPE = OWN_TYPES[0]


def discovery(types: Sequence[ResourceType], segments: Segments) -> Json:
    versions: dict[str, set[str]] = defaultdict(set)
    # kubectl gives an ambiguous name to the first group that has it.
    for type_ in sorted(types, key=lambda type_: (type_.custom, type_.resource.group)):
        versions[type_.resource.group].add(type_.resource.version)
    match segments:
        case ():
            return {"paths": ["/api", "/apis", "/version"]}
        case ("api",):
            return {"kind": "APIVersions", "versions": sorted(versions.get("", ()), key=version_rank)}
        case ("apis",):
            groups = [_group(name, its_versions) for name, its_versions in versions.items() if name]
            return {"apiVersion": "v1", "kind": "APIGroupList", "groups": groups}
        case ("apis", group) if group in versions:
            return {"apiVersion": "v1", "kind": "APIGroup", **_group(group, versions[group])}
        case ("api", version) if version in versions.get("", ()):
            return _resources(types, version)
        case ("apis", group, version) if version in versions.get(group, ()):
            return _resources(types, f"{group}/{version}")
    raise NotInCatalog(404, f"the inventory has nothing of {quoted('/'.join(segments[1:]))}")


def _group(name: str, versions: Iterable[str]) -> Json:
    listed = [{"groupVersion": f"{name}/{v}", "version": v} for v in sorted(versions, key=version_rank)]
    return {"name": name, "versions": listed, "preferredVersion": listed[0]}


def _resources(types: Sequence[ResourceType], api_version: str) -> Json:
    by_plural: dict[str, ResourceType] = {}
    for type_ in types:
        if type_.resource.api_version == api_version:
            by_plural.setdefault(type_.resource.plural, type_)
    resources = [
        {
            "name": plural,
            "singularName": type_.singular,
            "namespaced": type_.namespaced,
            "kind": type_.kind,
            "verbs": ["get", "list"] if type_ in OWN_TYPES else ["get", "list", "watch"],
            "shortNames": type_.short_names,
            "categories": type_.categories,
        }
        for plural, type_ in sorted(by_plural.items())
    ]
    return {
        "apiVersion": "v1",
        "kind": "APIResourceList",
        "groupVersion": api_version,
        "resources": resources,
    }

"""What a request's path asks for. Routing and authorisation read the same decoded segments."""

from dataclasses import dataclass
from urllib.parse import unquote

from sandfleet.kube import Json, Resource
from sandfleet.search.status import Refusal, quoted

GROUP, VERSION = "clusterpedia.io", "v1beta1"
API_VERSION = f"{GROUP}/{VERSION}"
BASE = ("apis", GROUP, VERSION)
RESOURCES, COLLECTIONS = "resources", "collectionresources"

Segments = tuple[str, ...]


@dataclass(frozen=True)
class ServerVersion:
    pass


@dataclass(frozen=True)
class OwnDiscovery:
    """Of the group clusterpedia.io itself."""

    segments: Segments


@dataclass(frozen=True)
class Discovery:
    cluster: str | None
    segments: Segments


@dataclass(frozen=True)
class Objects:
    cluster: str | None
    resource: Resource
    namespace: str | None
    name: str | None
    watch: bool = False
    """The path itself asks for one, in the older form `/watch/pods`."""


@dataclass(frozen=True)
class Collection:
    name: str | None


Target = ServerVersion | OwnDiscovery | Discovery | Objects | Collection


def segments_of(raw_path: str) -> Segments:
    raw = raw_path.encode(errors="surrogateescape")  # So that bytes which are not UTF-8 get replaced.
    segments = tuple(unquote(segment) for segment in raw.split(b"/") if segment)
    # kubectl puts its context's path before every other, so collections are found there too.
    return segments[4:] if segments[:8] == (*BASE, RESOURCES, *BASE, COLLECTIONS) else segments


def target_of(segments: Segments) -> Target:
    if segments == ("version",):
        return ServerVersion()
    if segments[:3] == BASE:
        match segments[3:]:
            case ("collectionresources",):
                return Collection(None)
            case ("collectionresources", name):
                return Collection(name)
            case ("resources", "clusters", cluster, *rest):
                return _in_cluster(cluster, tuple(rest))
            case ("resources", *rest):
                return _in_cluster(None, tuple(rest))
    if segments in ((), ("api",), BASE[:1], BASE[:2], BASE):
        return OwnDiscovery(segments)
    raise Refusal(404, f"nothing is at {_shown(segments)}; objects are under /{'/'.join(BASE)}/{RESOURCES}")


def attributes_of(segments: Segments) -> Json:
    """A GET of this path, as the hub's aggregator would put it to its authoriser."""
    if segments[:3] != BASE or len(segments) == len(BASE):
        return {"nonResourceAttributes": {"verb": "get", "path": "/" + "/".join(segments)}}
    named = dict(zip(("resource", "name", "subresource"), segments[3:], strict=False))
    verb = "get" if "name" in named else "list"
    return {"resourceAttributes": {"verb": verb, "group": GROUP, "version": VERSION, **named}}


def _in_cluster(cluster: str | None, segments: Segments) -> Target:
    match segments:
        case ("version",):
            return ServerVersion()
        case ("api", version, first, *rest):
            return _objects(cluster, "", version, (first, *rest))
        case ("apis", group, version, first, *rest):
            return _objects(cluster, group, version, (first, *rest))
        case () | ("api" | "apis", *_):
            return Discovery(cluster, segments)
    raise Refusal(404, f"search does not serve {_shown(segments)}")


def _objects(cluster: str | None, group: str, version: str, segments: Segments) -> Objects:
    if watch := segments[0] == "watch" and len(segments) > 1:
        segments = segments[1:]
    namespace = None
    if segments[0] == "namespaces" and len(segments) > 2:
        namespace, segments = segments[1], segments[2:]
    if len(segments) > 2:
        raise Refusal(404, f"search does not serve subresources such as {quoted(segments[2])}")
    name = segments[1] if len(segments) == 2 else None
    return Objects(cluster, Resource(group, version, segments[0]), namespace, name, watch)


def _shown(segments: Segments) -> str:
    return quoted("/" + "/".join(segments))

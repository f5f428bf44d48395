"""What a request asks of the API server, read as the server reads it. Pure."""

from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlencode

from sandfleet.kube import Resource
from sandfleet.kube.refusals import Refusal

Query = list[tuple[str, str]]

_NAMESPACE_SUBRESOURCES = ("status", "finalize")
# It maps each byte to itself, so a query that is written again says exactly the same.
_BYTEWISE = "latin-1"


@dataclass(frozen=True)
class Call:
    verb: str
    """As in RBAC: get, list, watch, create, update, patch, delete or deletecollection."""
    resource: Resource
    namespace: str = ""
    name: str = ""
    subresource: str = ""


def read_query(raw: str) -> Query:
    bytewise = raw.encode(errors="surrogateescape").decode(_BYTEWISE)
    return parse_qsl(bytewise, keep_blank_values=True, encoding=_BYTEWISE)


def write_query(query: Query) -> str:
    return urlencode(query, encoding=_BYTEWISE)


def first(query: Query, name: str) -> str | None:
    """The server ignores a parameter's later values."""
    return next((value for key, value in query if key == name), None)


def read_call(method: str, raw_path: str, query: Query) -> Call | None:
    """None for what is not about objects, such as discovery."""
    segments = [segment for segment in unquote(raw_path).split("/") if segment]
    if not raw_path.startswith("/") or {".", ".."} & set(segments):
        raise Refusal(400, "the path must start with / and have no . or .. in it")
    match segments:
        case ["api", version, *rest] if rest:
            group = ""
        case ["apis", group, version, *rest] if rest:
            pass
        case _:
            return None
    is_legacy_watch = rest[0] == "watch" and len(rest) > 1
    if is_legacy_watch:
        rest = rest[1:]
    namespace = ""
    if rest[0] == "namespaces" and len(rest) > 2 and (group or rest[2] not in _NAMESPACE_SUBRESOURCES):
        namespace, rest = rest[1], rest[2:]
    plural, name, subresource = [*rest, "", ""][:3]
    verb = _verb(method, query, is_named=bool(name), is_legacy_watch=is_legacy_watch)
    return Call(verb, Resource(group, version, plural), namespace, name, subresource) if verb else None


def _verb(method: str, query: Query, *, is_named: bool, is_legacy_watch: bool) -> str | None:
    if method == "DELETE":
        return "delete" if is_named else "deletecollection"
    if method != "GET":
        return {"POST": "create", "PUT": "update", "PATCH": "patch"}.get(method)
    if is_legacy_watch:
        return "watch"
    if is_named:
        return "get"
    watch = first(query, "watch")
    return "list" if watch is None or watch.lower() in ("0", "false") else "watch"

"""How a call on a collection is held to a shard's slice. Pure."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from sandfleet.kube import Json
from sandfleet.kube.refusals import Refusal
from sandfleet.messages.shards import ShardSpec
from sandfleet.resources.sharding.slices import Slice, slice_for
from sandfleet.shard_proxy.calls import Call, Query, first

JSON = "application/json"

Keeps = Callable[[Json], bool]


@dataclass(frozen=True)
class Narrowing:
    query: Query
    keeps: Keeps | None
    """Judges an object's metadata. None if the API server does all the narrowing."""


def narrow(spec: ShardSpec, call: Call, query: Query) -> Narrowing | None:
    """None if the call goes on as it is."""
    if call.verb not in ("list", "watch", "deletecollection"):
        return None
    part = slice_for(spec.limits, call.resource.group, call.resource.plural)
    keeps = _judge(part, call)
    if call.verb == "deletecollection" and keeps:
        # No selector can say which namespaces the server is to spare.
        if not part.holds(call.namespace):
            where = f"namespace {call.namespace}" if call.namespace else "cluster scope"
            raise Refusal(403, f"{call.resource} in {where} are not {spec.shard}'s to delete all at once")
        keeps = None
    if not keeps and not part.of_objects.terms:
        return None
    if part.of_objects.terms:
        callers = (first(query, "labelSelector") or "").strip()
        query = _with(query, "labelSelector", ",".join(filter(None, (str(part.of_objects), callers))))
    if keeps and first(query, "includeObject") == "None":
        query = _with(query, "includeObject", "Metadata")  # A Table's cells need not name the namespace.
    return Narrowing(query, keeps)


def accepting_json(accepted: Iterable[str]) -> str:
    """The same forms, such as Table or metadata alone, in the same order, but each as JSON."""
    choices = [choice for header in accepted for choice in header.split(",") if choice.strip()]
    in_json = (";".join([JSON, *map(str.strip, choice.split(";")[1:])]) for choice in choices)
    return ",".join(dict.fromkeys(in_json)) or JSON


def _judge(part: Slice, call: Call) -> Keeps | None:
    if not part.of_namespaces.terms or (call.namespace and part.holds(call.namespace)):
        return None
    field = "name" if (call.resource.group, call.resource.plural) == ("", "namespaces") else "namespace"
    return lambda metadata: part.holds(metadata.get(field) or "")


def _with(query: Query, name: str, value: str) -> Query:
    return [*((key, old) for key, old in query if key != name), (name, value)]

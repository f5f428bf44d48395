"""Snapshots as E2B names and lists them. Pure."""

import hashlib
from collections.abc import Mapping, Sequence

from sandfleet.client import AsyncSandbox, BatchResult, SnapshotInfo, State
from sandfleet.e2b_api import views
from sandfleet.e2b_api.errors import ApiError, unsupported
from sandfleet.e2b_api.listing import MAX_LIMIT, limit_in
from sandfleet.kube import Json
from sandfleet.messages.labels import quoted
from sandfleet.messages.requests import is_snapshot_id, is_snapshot_reference
from sandfleet.messages.snapshots import SnapshotState, page_token_of
from sandfleet.messages.subjects import E2B_CLAIM_PREFIX

DEFAULT_TAG = "default"
_PARAMETERS = {"sandboxID", "name", "limit", "nextToken"}


def reference_in(text: str, owner: str) -> str | None:
    """Our id or name for E2B's `[<team>/]<name or id>[:<tag>]`. None if no snapshot can have it."""
    name = text.removeprefix(f"{owner}/").removesuffix(f":{DEFAULT_TAG}")
    if is_snapshot_id(bare := name.removesuffix(f":{views.KEPT}")):
        return bare
    return name if is_snapshot_reference(name) else None


def request_id(namespace: str, key: str | None) -> str | None:
    """For an Idempotency-Key."""
    if not key:
        return None
    digest = hashlib.sha256(f"saving/{namespace}/{key}".encode(errors="surrogatepass")).hexdigest()
    return E2B_CLAIM_PREFIX + digest[:32]


def view(snapshot: SnapshotInfo, owner: str) -> Json:
    """The SDKs show these two fields alone, so the id's tag says what was kept."""
    name = snapshot.name
    names = [f"{owner}/{name}" + ("" if ":" in name else f":{DEFAULT_TAG}")] if name else []
    return {"snapshotID": f"{snapshot.id}:{views.KEPT}", "names": names}


def page(
    snapshots: Sequence[SnapshotInfo], query: Mapping[str, str], owner: str
) -> tuple[list[SnapshotInfo], str | None]:
    """`snapshots` are newest first. A name without a tag stands for all of its tags."""
    if unknown := sorted(set(query) - _PARAMETERS):
        raise unsupported(f"the list parameter {quoted(unknown[0])}")
    limit, after = limit_in(query.get("limit", str(MAX_LIMIT))), query.get("nextToken")
    source, name = query.get("sandboxID"), query.get("name")
    wanted = reference_in(name, owner) if name else None
    found = [
        each
        for each in snapshots
        if each.state != SnapshotState.SAVING
        and (not source or each.sandbox == source)
        and (not after or page_token_of(each) < after)
        and (not name or (wanted and wanted in (each.id, each.name)) or _untagged(each, owner, name))
    ]
    return found[:limit], page_token_of(found[limit - 1]) if len(found) > limit else None


def fork_entry(child: BatchResult[AsyncSandbox], domain: str) -> Json:
    if child.sandbox and child.sandbox.state != State.ENDED:
        return {"sandbox": views.connection(child.sandbox, domain)}
    error = ApiError.of(child.error) if child.error else ApiError(409, "this child has ended since")
    return {"error": {"code": error.status, "message": str(error)}}


def _untagged(snapshot: SnapshotInfo, owner: str, name: str) -> bool:
    return bool(snapshot.name and snapshot.name.partition(":")[0] == name.removeprefix(f"{owner}/"))

"""Where a request belongs, as far as the request itself tells."""

from enum import Enum
from typing import NamedTuple

from sandfleet.claimer.model.record import ClaimKey
from sandfleet.messages.announcements import ExpectRequest
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.requests import (
    MAX_REQUEST_BYTES,
    AdminGetRequest,
    ClaimRequest,
    ExplainRequest,
    GetRequest,
    ListRequest,
    PoolsRequest,
    ReleaseRequest,
    Request,
    check_owner,
    read_object,
)
from sandfleet.messages.subjects import NOBODY

_DEFAULT_NAMESPACE: str = ClaimRequest.model_fields["namespace"].default
_LONGEST_NAMESPACE = 63


class InNamespace(NamedTuple):
    namespace: str


class WithSandbox(NamedTuple):
    owner: str | None
    """None stands for any."""
    sandbox: str


class WithClaim(NamedTuple):
    claim: ClaimKey


class WithSnapshot(NamedTuple):
    """A claim that leaves its namespace to its snapshot."""

    claim: ClaimKey
    snapshot: str


class Shared(Enum):
    ANY_SHARD = "any"
    EVERY_SHARD = "every"


OneShard = InNamespace | WithSandbox | WithClaim | WithSnapshot


def place_of(owner: str, request: Request) -> OneShard | Shared:
    """For every verb but claim. An administrator's request may name an owner itself."""
    whose: str | None = getattr(request, "owner", None) if owner == NOBODY else owner
    match request:
        case ReleaseRequest(sandbox=None, claim=None) | ListRequest() | PoolsRequest(namespace=None):
            return Shared.EVERY_SHARD
        case PoolsRequest(namespace=str(namespace)) | ExpectRequest(namespace=namespace):
            return InNamespace(namespace)
        case GetRequest(claim=str(claim)) | ExplainRequest(claim=claim) if whose:
            return WithClaim(ClaimKey(whose, claim))
        case GetRequest(sandbox=str(sandbox)) | AdminGetRequest(sandbox=sandbox):
            return WithSandbox(whose, sandbox)
    return Shared.ANY_SHARD


def place_of_claim(owner: str, body: bytes) -> OneShard | None:
    """None for one that any shard can reject. The usual claim is not validated, which its shard will do."""
    try:
        fields = read_object(body, MAX_REQUEST_BYTES)
        namespace = fields.get("namespace")
        if namespace is None and fields.get("snapshot") is not None:
            check_owner(owner)
            request = ClaimRequest.check(fields)
            return WithSnapshot(ClaimKey(owner, request.id), request.snapshot or "")
    except SandfleetError:
        return None
    if namespace is None:
        return InNamespace(_DEFAULT_NAMESPACE)
    return (
        InNamespace(namespace)
        if isinstance(namespace, str) and len(namespace) <= _LONGEST_NAMESPACE
        else None
    )


def place_of_queued_release(owner: str, body: bytes) -> OneShard | None:
    try:
        check_owner(owner)
        place = place_of(owner, GetRequest.parse(body))
    except SandfleetError:
        return None
    return None if isinstance(place, Shared) else place

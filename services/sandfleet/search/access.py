"""Who a caller is and what they may read, as the hub says. Only a token's hash outlives its review."""

import asyncio
import hashlib
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable

import orjson

from sandfleet.kube import Json, Kube, KubeError, Resource
from sandfleet.kube.resource import ACCESS_REVIEWS, TOKEN_REVIEWS
from sandfleet.search.paths import BASE, RESOURCES, Segments, attributes_of
from sandfleet.search.status import Refusal, quoted

YES_SECONDS, NO_SECONDS = 10, 1
MAX_VERDICTS = 2048
MAX_OPEN_REVIEWS = 128

_WHOLE_INVENTORY = (*BASE, RESOURCES)


class _Verdicts:
    """Recent answers, of which an empty one is a no. Callers who ask the same at once share one review."""

    def __init__(self) -> None:
        self._known: OrderedDict[bytes, tuple[float, Json]] = OrderedDict()
        self._open: dict[bytes, asyncio.Task[Json]] = {}

    async def get(self, question: bytes, review: Callable[[], Awaitable[Json]]) -> Json:
        key = hashlib.sha256(question).digest()
        expiry, verdict = self._known.get(key, (0, {}))
        if time.monotonic() < expiry:
            return verdict
        if key not in self._open:
            if len(self._open) >= MAX_OPEN_REVIEWS:
                raise Refusal(429, "too many callers are waiting to be checked by the hub")
            self._open[key] = task = asyncio.create_task(self._ask(key, review))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())  # All may have left.
        return await asyncio.shield(self._open[key])

    async def _ask(self, key: bytes, review: Callable[[], Awaitable[Json]]) -> Json:
        try:
            verdict = await review()
        except KubeError as error:
            # Not its text: the caller may be anyone, and a rejected review may be quoted in it.
            cause = f"HTTP {error.status}" if error.status else "no answer"
            raise Refusal(503, f"the hub, which checks every caller, gave {cause}") from None
        finally:
            del self._open[key]
        self._known[key] = (time.monotonic() + (YES_SECONDS if verdict else NO_SECONDS), verdict)
        self._known.move_to_end(key)
        if len(self._known) > MAX_VERDICTS:
            self._known.popitem(last=False)
        return verdict


class Access:
    def __init__(self, hub: Kube) -> None:
        self._hub = hub
        self._users = _Verdicts()
        self._grants = _Verdicts()

    async def authenticate(self, authorization: str) -> Json:
        """The user that an Authorization header stands for."""
        scheme, _, token = authorization.strip().partition(" ")
        token = token.strip()
        if scheme.lower() != "bearer" or not token or not token.isascii():
            raise Refusal(401, "search needs a bearer token that the hub accepts")

        async def review() -> Json:
            status = await self._review(TOKEN_REVIEWS, "TokenReview", {"token": token})
            user: Json = status.get("user", {}) if status.get("authenticated") else {}
            return user

        if user := await self._users.get(token.encode(), review):
            return user
        raise Refusal(401, "the hub does not accept this bearer token")

    async def authorise(self, user: Json, segments: Segments) -> None:
        asked = attributes_of(segments)

        async def review() -> Json:
            is_allowed = await self._may(user, asked)
            # RBAC has no wildcard for the subresources of one resource, so this right stands for them all.
            if is_allowed is None and segments[:4] == _WHOLE_INVENTORY != segments:
                is_allowed = await self._may(user, attributes_of(_WHOLE_INVENTORY))
            return {"allowed": True} if is_allowed else {}

        if not await self._grants.get(orjson.dumps([user, asked]), review):
            raise Refusal(403, f"User {quoted(user.get('username', ''))} cannot {_described(asked)}")

    async def _may(self, user: Json, attributes: Json) -> bool | None:
        """None if no authoriser has an opinion."""
        subject = {"user": user.get("username"), **{key: user.get(key) for key in ("uid", "groups", "extra")}}
        status = await self._review(ACCESS_REVIEWS, "SubjectAccessReview", subject | attributes)
        return True if status.get("allowed") else False if status.get("denied") else None

    async def _review(self, resource: Resource, kind: str, spec: Json) -> Json:
        review = {"apiVersion": resource.api_version, "kind": kind, "metadata": {}, "spec": spec}
        status: Json = (await self._hub.create(resource, review)).get("status", {})
        return status


def _described(attributes: Json) -> str:
    if not (asked := attributes.get("resourceAttributes")):
        return f"get path {quoted(attributes['nonResourceAttributes']['path'])}"
    resource = "/".join(asked[part] for part in ("resource", "subresource") if part in asked)
    named = f" named {quoted(asked['name'])}" if "name" in asked else ""
    return (
        f"{asked['verb']} resource {quoted(resource)}{named} in API group {quoted(asked['group'])} on the hub"
    )

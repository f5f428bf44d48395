"""Who a caller is and what they may read, as the hub says. Only a token's hash outlives its review."""

import asyncio
import hashlib
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable

import orjson

from sandfleet.kube import Forbidden, Json, Kube, KubeError, Resource
from sandfleet.kube.resource import ACCESS_REVIEWS, RULES_REVIEWS, TOKEN_REVIEWS
from sandfleet.runtime.tasks import for_each
from sandfleet.search.grants import EVERYTHING, Grant, Place, places_in
from sandfleet.search.paths import BASE, RESOURCES, Discovery, Objects, Segments, Target, attributes_of
from sandfleet.search.status import Refusal, quoted

NO_SECONDS = 1
MAX_VERDICTS = 2048
MAX_OPEN_REVIEWS = 128
MAX_PLACES = 256
PLACES_AT_ONCE = 8
# No namespace can have this name, so only ClusterRoleBindings count. Whoever administers a namespace of the
# hub has no say over the namespaces of that name in members.
_NO_NAMESPACE = "search:cluster-wide"

_WHOLE_INVENTORY = (*BASE, RESOURCES)


class _Verdicts:
    """Recent answers, of which an empty one is a no. Callers who ask the same at once share one review."""

    def __init__(self, yes_seconds: float) -> None:
        self._yes_seconds = yes_seconds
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
        seconds = self._yes_seconds if verdict else min(self._yes_seconds, NO_SECONDS)
        self._known[key] = (time.monotonic() + seconds, verdict)
        self._known.move_to_end(key)
        if len(self._known) > MAX_VERDICTS:
            self._known.popitem(last=False)
        return verdict


class Access:
    def __init__(self, hub: Kube, yes_seconds: float) -> None:
        self._hub = hub
        self._users = _Verdicts(yes_seconds)
        self._paths = _Verdicts(yes_seconds)
        self._grants = _Verdicts(yes_seconds)

    async def authenticate(self, authorization: str) -> Json:
        """The user that an Authorization header stands for."""
        scheme, _, token = authorization.strip().partition(" ")
        token = token.strip()
        if scheme.lower() != "bearer" or not token or not token.isascii():
            raise Refusal(401, "search needs a bearer token that the hub accepts")

        async def review() -> Json:
            status = await _review(self._hub, TOKEN_REVIEWS, "TokenReview", {"token": token})
            user: Json = status.get("user", {}) if status.get("authenticated") else {}
            return user

        if user := await self._users.get(token.encode(), review):
            return user
        raise Refusal(401, "the hub does not accept this bearer token")

    async def authorise(self, user: Json, authorization: str, segments: Segments, target: Target) -> Grant:
        """A right to the path shows all that is under it. Without one, a grant may show a part."""
        asked = attributes_of(segments)

        async def review() -> Json:
            is_allowed = await self._may(user, asked)
            # RBAC has no wildcard for the subresources of one resource, so this right stands for them all.
            if is_allowed is None and segments[:4] == _WHOLE_INVENTORY != segments:
                is_allowed = await self._may(user, attributes_of(_WHOLE_INVENTORY))
            if is_allowed is None and "resourceAttributes" in asked:
                return {"depends_on_grant": True} if await grant_of_user() else {}
            return {"allowed": True} if is_allowed else {}

        async def grant_of_user() -> Grant | None:
            found = await self._grants.get(orjson.dumps(user), lambda: self._find_grant(user, authorization))
            return found.get("grant")

        verdict = await self._paths.get(orjson.dumps([user, asked]), review)
        if verdict.get("allowed"):
            return EVERYTHING
        who = f"User {quoted(user.get('username', ''))}"
        if not (verdict and (grant := await grant_of_user())):
            raise Refusal(403, f"{who} cannot {_described(asked)}")
        if lacking := _lacking(grant, target):
            raise Refusal(403, f"{who} is not granted {lacking} in search")
        return grant

    async def _find_grant(self, user: Json, authorization: str) -> Json:
        """Only the user can ask for their rules. Those only propose places, which the hub then decides on."""
        credentials = (await self._hub.credentials()).of_caller(" ".join(authorization.split(maxsplit=1)))
        try:
            async with Kube(credentials, None, "sandfleet-search") as as_user:
                spec = {"namespace": _NO_NAMESPACE}
                status = await _review(as_user, RULES_REVIEWS, "SelfSubjectRulesReview", spec)
        except Forbidden:
            return {}
        except KubeError as error:
            if error.status == 401:
                raise Refusal(401, "the hub does not accept this bearer token") from None
            raise
        proposed, allowed = places_in(status.get("resourceRules") or ()), []
        if len(proposed) > MAX_PLACES:
            raise Refusal(403, f"the caller's grants name over {MAX_PLACES} pairs of cluster and namespace")

        async def confirm(place: Place) -> None:
            if await self._may(user, place.attributes()):
                allowed.append(place)

        await for_each(list(proposed), confirm, at_once=PLACES_AT_ONCE)
        return {"grant": Grant(allowed)} if allowed else {}

    async def _may(self, user: Json, attributes: Json) -> bool | None:
        """None if no authoriser has an opinion."""
        subject = {"user": user.get("username"), **{key: user.get(key) for key in ("uid", "groups", "extra")}}
        status = await _review(self._hub, ACCESS_REVIEWS, "SubjectAccessReview", subject | attributes)
        return True if status.get("allowed") else False if status.get("denied") else None


async def _review(hub: Kube, resource: Resource, kind: str, spec: Json) -> Json:
    review = {"apiVersion": resource.api_version, "kind": kind, "metadata": {}, "spec": spec}
    status: Json = (await hub.create(resource, review)).get("status", {})
    return status


def _lacking(grant: Grant, target: Target) -> str | None:
    """What the path names outside the grant. Whether that exists makes no difference."""
    cluster = target.cluster if isinstance(target, Objects | Discovery) else None
    if cluster and not grant.reaches(cluster):
        return f"the cluster {quoted(cluster)}"
    if isinstance(target, Objects) and target.namespace:
        clusters = [cluster] if cluster else [place.cluster for place in grant.places]
        if not any(grant.covers(each, target.namespace) for each in clusters):
            return f"the namespace {quoted(target.namespace)}"
    return None


def _described(attributes: Json) -> str:
    if not (asked := attributes.get("resourceAttributes")):
        return f"get path {quoted(attributes['nonResourceAttributes']['path'])}"
    resource = "/".join(asked[part] for part in ("resource", "subresource") if part in asked)
    named = f" named {quoted(asked['name'])}" if "name" in asked else ""
    return (
        f"{asked['verb']} resource {quoted(resource)}{named} in API group {quoted(asked['group'])} on the hub"
    )

"""Kubernetes' AdmissionReview, over HTTP."""

import asyncio
import base64
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from typing import Literal

import orjson
from aiohttp import web
from prometheus_client import Counter
from pydantic import BaseModel, Field, ValidationError

from sandfleet.kube import Json, KubeError
from sandfleet.resources.installation.webhooks import TIMEOUT_SECONDS

# An object may have 3 MiB, and an update brings two.
MAX_BODY_BYTES = 7 << 20
MAX_OPEN = 256
# Larger reviews take turns, since that many of them would not fit into memory.
SMALL_BODY_BYTES = 128 << 10
MAX_LARGE_OPEN = 4
# So that the caller gets our reason, and not the API server's timeout.
ANSWER_SECONDS = TIMEOUT_SECONDS - 1

REVIEWS = Counter("sandfleet_webhook_reviews", "Admission requests, by outcome.", ["webhook", "result"])


class Refusal(Exception):
    """Its text tells the object's author why it is not admitted."""


class Request(BaseModel):
    uid: str
    operation: Literal["CREATE", "UPDATE"]
    namespace: str = Field(pattern=r"^[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?$")
    object: Json
    dry_run: bool = Field(default=False, alias="dryRun")


class _Review(BaseModel):
    request: Request


Admit = Callable[[Request], Awaitable[Json]]
"""Returns the fields of the object's spec to replace, or raises `Refusal`."""


class Handler:
    def __init__(self, webhooks: Mapping[str, Admit]) -> None:
        self._webhooks = webhooks
        self._open = 0
        self._large_turns = asyncio.Semaphore(MAX_LARGE_OPEN)

    async def __call__(self, request: web.BaseRequest) -> web.Response:
        name = request.path.removeprefix("/")
        if request.method != "POST" or name not in self._webhooks:
            raise web.HTTPNotFound(text=f"POST an AdmissionReview to /{', /'.join(self._webhooks)}")
        if self._open >= MAX_OPEN:
            raise web.HTTPTooManyRequests(text=f"{MAX_OPEN} reviews are in progress")
        is_small = request.content_length is not None and request.content_length <= SMALL_BODY_BYTES
        self._open += 1
        try:
            # The wait ends with the caller's, which is TIMEOUT_SECONDS for an API server.
            async with contextlib.nullcontext() if is_small else self._large_turns:
                asked = await _read(request)
                result, response = await _decide(self._webhooks[name], asked)
        finally:
            self._open -= 1
        REVIEWS.labels(name, result).inc()
        review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        body = orjson.dumps(review | {"response": response | {"uid": asked.uid}})
        return web.Response(body=body, content_type="application/json")


async def _read(request: web.BaseRequest) -> Request:
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            body = await request.clone(client_max_size=MAX_BODY_BYTES).read()
        return _Review.model_validate_json(body).request
    except TimeoutError:
        raise web.HTTPRequestTimeout from None
    except ValidationError:
        raise web.HTTPBadRequest(text="the body must be an AdmissionReview of admission.k8s.io/v1") from None


async def _decide(admit: Admit, request: Request) -> tuple[str, Json]:
    def denial(code: int, message: str) -> Json:
        return {"allowed": False, "status": {"code": code, "message": message}}

    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            fields = await admit(request)
    except Refusal as refusal:
        return "refused", denial(403, str(refusal))
    except (KubeError, TimeoutError) as error:
        return "failed", denial(503, f"it cannot decide now: {str(error) or 'the API server is slow'}")
    except (LookupError, TypeError, AttributeError):
        raise web.HTTPBadRequest(text="the object is not of the kind that this webhook takes") from None
    if not fields:
        return "unchanged", {"allowed": True}
    steps = [{"op": "add", "path": f"/spec/{name}", "value": value} for name, value in fields.items()]
    patch = base64.b64encode(orjson.dumps(steps)).decode()
    return "changed", {"allowed": True, "patchType": "JSONPatch", "patch": patch}

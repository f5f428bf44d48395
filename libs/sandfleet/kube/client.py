"""Calls to one API server. Every call has a deadline and fails with a `KubeError`."""

import asyncio
import random
import re
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, aclosing, asynccontextmanager, nullcontext, suppress
from typing import Self
from urllib.parse import urlencode

import aiohttp
import orjson
from yarl import URL

from sandfleet import tracing
from sandfleet.kube.clock import RemoteClock
from sandfleet.kube.connections import Answer, Connections
from sandfleet.kube.credentials import Credentials, load_credentials
from sandfleet.kube.decoding import decode
from sandfleet.kube.errors import KubeError, NotFound, QuotaConflict, Unavailable, error_for
from sandfleet.kube.renewal import Renewal
from sandfleet.kube.resource import Json, Resource
from sandfleet.kube.slow_writes import SLOW_SECONDS, SlowWrites
from sandfleet.kube.watching import event_groups

CALL_SECONDS = 10
READ_TIMEOUT = aiohttp.ClientTimeout(total=CALL_SECONDS)
# An API server gives a write 34 s, of which a webhook may take 30. Hanging up sooner would cancel it.
WRITE_TIMEOUT = aiohttp.ClientTimeout(total=40)
LIST_TIMEOUT = aiohttp.ClientTimeout(total=60)
PAGE_SIZE = 500
TRIES = 4
QUOTA_TRIES = 4
MAX_QUOTA_PAUSE_SECONDS = 0.1
MAX_RETRY_AFTER_SECONDS = 5

MERGE_PATCH = "application/merge-patch+json"
STRATEGIC_PATCH = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"

# A code, an agent and quoted text. A proxy may join several in one header.
_WARNING = re.compile(r'\d{3} \S+ "((?:[^"\\]|\\.)*)"')


class Kube:
    """A client of one API server. Callers limit their concurrency, so no lease renewal waits in a queue."""

    def __init__(
        self,
        credentials: Credentials,
        source: tuple[str | None, str | None] | None,
        agent: str,
        *,
        on_warning: Callable[[str], None] | None = None,
        clock: RemoteClock | None = None,
    ) -> None:
        """`source` is the kubeconfig and context from which the credentials are renewed, if any."""
        self._renewal = Renewal(credentials, source)
        self._agent = agent
        self._on_warning = on_warning
        self._clock = clock or RemoteClock()
        """The server's, which each answer corrects."""
        self._outage: str | None = None
        self._under_way: set[asyncio.Timeout] = set()
        self._slow_writes = SlowWrites(self._answers, CALL_SECONDS)
        self._connections = Connections(credentials.server)
        self._session = aiohttp.ClientSession(  # For watches, and for calls through a proxy.
            connector=aiohttp.TCPConnector(limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=["Accept-Encoding"],
        )

    @classmethod
    async def connect(
        cls,
        kubeconfig: str | None = None,
        context: str | None = None,
        *,
        agent: str = "sandfleet",
        clock: RemoteClock | None = None,
    ) -> Self:
        return cls(await load_credentials(kubeconfig, context), (kubeconfig, context), agent, clock=clock)

    @property
    def server(self) -> str:
        return self._renewal.credentials.server

    def suspend(self, why: str) -> None:
        """Until `resume`, every call but `check_ready` fails at once, also those under way."""
        self._outage = why
        for call in self._under_way:
            if not call.expired():
                call.reschedule(0)

    def resume(self) -> None:
        self._outage = None

    async def close(self) -> None:
        await self._session.close()
        await self._connections.close()
        await self._renewal.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def credentials(self) -> Credentials:
        """Renewed if they are due, so ask for each request."""
        return await self._renewal.current()

    async def renew(self, refused: Credentials) -> bool:
        """After a 401. Whether there are other credentials to try now."""
        return await self._renewal.replace(refused)

    async def get(self, resource: Resource, namespace: str, name: str) -> Json | None:
        """The object as it is now, or None if there is none."""
        try:
            return await self.call("GET", resource.path(namespace, name))
        except NotFound:
            return None

    async def create(self, resource: Resource, obj: Json, *, strict: bool = False) -> Json:
        """`Conflict` means that the name is taken. With `strict`, an unknown field is `Rejected`."""
        query = {"fieldValidation": "Strict"} if strict else None
        path = resource.path(obj["metadata"].get("namespace", ""))
        for _ in range(QUOTA_TRIES - 1):
            with suppress(QuotaConflict):
                return await self.call("POST", path, obj, query=query)
            await asyncio.sleep(random.uniform(0, MAX_QUOTA_PAUSE_SECONDS))
        return await self.call("POST", path, obj, query=query)

    async def patch(
        self,
        resource: Resource,
        namespace: str,
        name: str,
        patch: Json,
        *,
        version: int | str | None = None,
        subresource: str = "",
        content_type: str = MERGE_PATCH,
    ) -> Json:
        """With a `version`, raises `Conflict` if the object has left that version."""
        if version is not None:
            patch = patch | {"metadata": patch.get("metadata", {}) | {"resourceVersion": str(version)}}
        path = resource.path(namespace, name, subresource)
        return await self.call("PATCH", path, patch, content_type=content_type)

    async def set_fields(
        self,
        resource: Resource,
        namespace: str,
        name: str,
        version: int,
        fields: Json,
        *,
        subresource: str = "",
    ) -> Json:
        """Replaces each value whole, at a path such as `spec/containers/0/image`, unless it has moved on."""
        steps = [
            {"op": "add", "path": f"/{path}", "value": value}
            for path, value in (fields | {"metadata/resourceVersion": str(version)}).items()
        ]
        path = resource.path(namespace, name, subresource)
        return await self.call("PATCH", path, steps, content_type=JSON_PATCH)

    async def apply(self, resource: Resource, obj: Json) -> Json:
        """Create or update by server-side apply. This also revives an object that was just deleted."""
        path = resource.path(obj["metadata"].get("namespace", ""), obj["metadata"]["name"])
        query = {"fieldManager": self._agent, "force": "true"}
        return await self.call("PATCH", path, obj, query=query, content_type=APPLY_PATCH)

    async def delete(
        self,
        resource: Resource,
        namespace: str,
        name: str,
        *,
        uid: str,
        version: int | None = None,
        grace_seconds: int | None = None,
    ) -> Json:
        """Delete exactly that object, or raise `Conflict`. Returns the object or a Status."""
        preconditions = {"uid": uid} if version is None else {"uid": uid, "resourceVersion": str(version)}
        options = {"preconditions": preconditions, "gracePeriodSeconds": grace_seconds}
        return await self.call("DELETE", resource.path(namespace, name), options)

    async def pages(
        self,
        resource: Resource,
        namespace: str = "",
        *,
        labels: str = "",
        fields: str = "",
        size: int = PAGE_SIZE,
    ) -> AsyncGenerator[Json]:
        """The pages of one snapshot. Nothing can be inferred from one that ended in an error."""
        query = {"limit": str(size), "labelSelector": labels, "fieldSelector": fields}
        while True:
            page = await self.call("GET", resource.path(namespace), query=query, timeout=LIST_TIMEOUT)
            page["items"] = page.get("items") or []
            for item in page["items"]:
                item.setdefault("apiVersion", resource.api_version)
                item.setdefault("kind", page["kind"].removesuffix("List"))
            yield page
            query["continue"] = page["metadata"].get("continue", "")
            if not query["continue"]:
                return

    async def items(
        self, resource: Resource, namespace: str = "", *, labels: str = "", fields: str = ""
    ) -> AsyncIterator[Json]:
        async for page in self.pages(resource, namespace, labels=labels, fields=fields):
            for item in page["items"]:
                yield item

    async def watch(
        self,
        resource: Resource,
        version: str,
        *,
        seconds: int,
        labels: str = "",
        fields: str = "",
        namespace: str = "",
        gather_seconds: float = 0,
    ) -> AsyncGenerator[list[Json]]:
        """Events after `version`, bookmarks included, grouped as they arrive, for `seconds`.

        While they come in a flood, groups are up to `gather_seconds` apart, unless they are large.
        """
        query = {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
            "labelSelector": labels,
            "fieldSelector": fields,
        }
        timeout = aiohttp.ClientTimeout(connect=10, sock_read=seconds + 10)
        async with (
            self._stream(_with_query(resource.path(namespace), query), timeout) as response,
            aclosing(event_groups(response, resource, gather_seconds)) as groups,
        ):
            async for events in groups:
                yield events

    async def call(
        self,
        method: str,
        path: str,
        body: Json | list[Json] | None = None,
        *,
        query: dict[str, str] | None = None,
        content_type: str = "application/json",
        timeout: aiohttp.ClientTimeout | None = None,
        accept: str | None = None,
    ) -> Json:
        if self._outage:
            raise Unavailable(self._outage)
        interruption = asyncio.timeout(None)
        timeout = timeout or (READ_TIMEOUT if method == "GET" else WRITE_TIMEOUT)
        try:
            async with interruption:
                self._under_way.add(interruption)
                with (
                    self._slow_writes.watching(interruption) if timeout is WRITE_TIMEOUT else nullcontext(),
                    tracing.child(f"kubernetes {method}", kind="client") as span,
                ):
                    target = _with_query(path, query)
                    answer = await self._request(method, target, body, content_type, timeout, accept)
                    span.describe_http(method, path, answer.status)
                    decoded: Json = decode(answer.body)
                    return decoded
        except TimeoutError:
            raise Unavailable(self._outage or f"API server {self.server}: no answer in time") from None
        except orjson.JSONDecodeError:  # Such as the page of a proxy, or of a server that is no API server.
            raise Unavailable(f"API server {self.server}: its answer is not JSON") from None
        finally:
            self._under_way.discard(interruption)

    async def is_namespaced(self, resource: Resource) -> bool:
        served = await self.call("GET", resource.path().rpartition("/")[0])
        return any(each["name"] == resource.plural and each["namespaced"] for each in served["resources"])

    async def check_ready(self, seconds: float) -> None:
        """Raises unless it serves. One that shuts down fails /readyz for its load balancer, and serves on."""
        try:
            await self._check("/readyz?exclude=shutdown", seconds)
        except KubeError as error:
            if error.status != 404:
                raise
            await self._check("/healthz", seconds)

    async def _answers(self) -> bool:
        try:
            await self._check("/livez/ping", CALL_SECONDS - SLOW_SECONDS)
        except KubeError as error:
            return bool(error.status)
        return True

    async def _check(self, path: str, seconds: float) -> None:
        await self._request("GET", path, None, "", aiohttp.ClientTimeout(total=seconds))

    async def _request(
        self,
        method: str,
        target: str,
        body: Json | list[Json] | None,
        content_type: str,
        timeout: aiohttp.ClientTimeout,
        accept: str | None = None,
    ) -> Answer:
        credentials, headers = await self.credentials(), self._headers(accept)
        if body is not None:
            headers.append(("Content-Type", content_type))
        try:
            data = b"" if body is None else orjson.dumps(body)
            for tries_left in reversed(range(TRIES)):
                self._check_open()
                asked_at, sent = time.monotonic(), headers + credentials.headers
                if self._connections.can_reach(credentials):
                    answer = await self._connections.call(
                        credentials, method, target, sent, data, timeout.total
                    )
                else:
                    async with self._send(credentials, method, target, sent, data, timeout) as response:
                        answer = _answer_of(response, await response.read())
                if self._is_success(answer, asked_at):
                    break
                credentials = await self._before_retry(answer, credentials, tries_left)
            return answer
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise Unavailable(explain_failure(credentials, error)) from error

    @asynccontextmanager
    async def _stream(
        self, target: str, timeout: aiohttp.ClientTimeout
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        credentials = await self.credentials()
        try:
            for tries_left in reversed(range(TRIES)):
                self._check_open()
                asked_at, sent = time.monotonic(), self._headers() + credentials.headers
                async with self._send(credentials, "GET", target, sent, b"", timeout) as response:
                    answer = _answer_of(response, await response.read() if response.status >= 300 else b"")
                    if self._is_success(answer, asked_at):
                        yield response
                        return
                credentials = await self._before_retry(answer, credentials, tries_left)
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise Unavailable(explain_failure(credentials, error)) from error

    def _check_open(self) -> None:
        if self._session.closed:
            raise Unavailable(f"API server {self.server}: the connection has been given up")

    def _headers(self, accept: str | None = None) -> list[tuple[str, str]]:
        headers = [("User-Agent", self._agent), ("Accept", accept or "application/json")]
        if trace := tracing.traceparent():
            headers.append((tracing.HEADER, trace))
        return headers

    def _send(
        self,
        credentials: Credentials,
        method: str,
        target: str,
        headers: list[tuple[str, str]],
        data: bytes,
        timeout: aiohttp.ClientTimeout,
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        return self._session.request(
            method,
            URL(credentials.server + target, encoded=True),
            data=data or None,
            headers=headers,
            timeout=timeout,
            ssl=credentials.tls,
            server_hostname=credentials.server_name,
            proxy=credentials.proxy,
            allow_redirects=False,
        )

    def _is_success(self, answer: Answer, asked_at: float) -> bool:
        """Also takes note of what its headers say."""
        if self._on_warning:
            for quoted in _WARNING.findall(answer.headers.get("warning", "")):
                self._on_warning(re.sub(r"\\(.)", r"\1", quoted))
        if answer.status < 300:
            self._clock.read_date(answer.headers.get("date", ""), asked_at)
        return answer.status < 300

    async def _before_retry(self, answer: Answer, credentials: Credentials, tries_left: int) -> Credentials:
        """The credentials for the next try. Raises the refusal if there is to be none."""
        refusal = error_for(answer.status, answer.body)
        if answer.status == 429 and tries_left:
            pause = answer.headers.get("retry-after", "")
            await asyncio.sleep(min(int(pause) if pause.isdecimal() else 1, MAX_RETRY_AFTER_SECONDS))
            return credentials
        if answer.status == 401 and tries_left and await self.renew(credentials):
            return self._renewal.credentials
        if answer.status == 401 and self._renewal.problem:
            raise Unavailable(f"{refusal}, and renewing failed: {self._renewal.problem}", 401)
        raise refusal


def _with_query(path: str, query: dict[str, str] | None) -> str:
    return f"{path}?{urlencode({name: value for name, value in query.items() if value})}" if query else path


def _answer_of(response: aiohttp.ClientResponse, body: bytes) -> Answer:
    headers = {name.lower(): ", ".join(response.headers.getall(name)) for name in response.headers}
    return Answer(response.status, headers, body)


def explain_failure(credentials: Credentials, error: Exception) -> str:
    """Of a request that got no answer from the API server."""
    cause = str(error.os_error if isinstance(error, aiohttp.ClientConnectorError) else error)
    if isinstance(error, aiohttp.ClientHttpProxyError):  # Its own text may hold the proxy's password.
        cause = f"it answers {error.status} {error.message}"
    proxy = f" through the proxy {URL(credentials.proxy).host_port_subcomponent}" if credentials.proxy else ""
    return f"API server {credentials.server}{proxy}: {cause or 'no answer in time'}"

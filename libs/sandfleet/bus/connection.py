"""One NATS connection: plain messages, requests and acknowledged publishes."""

import asyncio
import contextlib
import os
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from typing import Any, Self

import nats.errors
import orjson
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from sandfleet.bus.denials import Denials
from sandfleet.bus.errors import BusError, NoResponders, Refused, SequenceConflict
from sandfleet.bus.failing_writes import FailingWrites
from sandfleet.bus.requests import Exchange, Requests
from sandfleet.bus.security import NatsSecurity
from sandfleet.bus.transport import TolerantClient

DEFAULT_URL = "nats://127.0.0.1:4222"
# Before it, compare-and-set is unsound in a cluster, and claims rely on it.
OLDEST_SERVER = (2, 11)
UPGRADE_SERVER = "Upgrade NATS to 2.11 or later."
REQUEST_SECONDS = 5.0
RECONNECT_SECONDS = 0.25
PING_SECONDS = 5
REPEAT_SECONDS = 30
# Headers count towards the server's limit, and a message over it costs the connection.
HEADER_ROOM_BYTES = 4096
SUBSCRIPTION_BACKLOG_BYTES = 64 << 20

_AFTER = "Nats-Expected-Last-Subject-Sequence"
_NO_RESPONDERS = "503"
_MISMATCH_CODES = (10071, 10164)
_MISSING_CODES = (10014, 10037, 10059)  # consumer, message, stream


def configured_url(url: str | None) -> str:
    return url or os.environ.get("SANDFLEET_NATS_URL") or os.environ.get("NATS_URL") or DEFAULT_URL


def redacted(url: str) -> str:
    return ",".join(re.sub(r"^(\s*\w+://)?.*@", r"\1", server) for server in url.split(","))


class Bus:
    """While the connection is down calls fail at once, rather than queue and take effect much later."""

    def __init__(
        self,
        url: str | None,
        on_error: Callable[[Exception], None] | None = None,
        *,
        security: NatsSecurity | None = None,
    ) -> None:
        url = configured_url(url)
        self.address = redacted(url)
        self.last_error: Exception | None = None
        self._reported: dict[str, float] = {}
        self.failing_writes = FailingWrites()
        self._url = url
        self._on_error = on_error
        self._security = (security or NatsSecurity()).with_environment()
        self._denials = Denials()
        self._check_attempt: Callable[[Exception], None] | None = None
        self._nats = TolerantClient()
        self._requests: Requests | None = None
        loop = asyncio.get_running_loop()
        self.interrupted: asyncio.Future[None] = loop.create_future()
        """Done when the present connection breaks. Each connection has its own."""
        self.closed: asyncio.Future[None] = loop.create_future()
        self.streams_seen: set[str] = set()
        """Those found on the present connection. If one is missing, somebody has deleted it."""

    async def connect(
        self, name: str, inbox_prefix: str = "_INBOX", *, gives_up_if_refused: bool = False
    ) -> Self:
        """Tries until it succeeds; put a timeout around it. Reconnects for ever afterwards."""
        servers = [part.strip() for part in self._url.split(",") if part.strip()] or [DEFAULT_URL]
        self._denials.inbox_prefix = inbox_prefix
        with _Guard(self.address), self._attempts(gives_up_if_refused):
            await self._nats.connect(
                servers if len(servers) > 1 else servers[0],
                name=name,
                inbox_prefix=inbox_prefix,
                max_reconnect_attempts=-1,
                reconnect_time_wait=RECONNECT_SECONDS,  # type: ignore[arg-type]
                ping_interval=PING_SECONDS,
                error_cb=self._note_error,
                disconnected_cb=self._note_interruption,
                closed_cb=self._note_closing,
                **self._security.connect_options(),
            )
        return self

    async def close(self) -> None:
        with contextlib.suppress(nats.errors.Error, OSError):
            async with asyncio.timeout(REQUEST_SECONDS):
                await self._nats.close()

    @property
    def connected(self) -> bool:
        return self._nats.is_connected

    @property
    def refused_us(self) -> bool:
        return "authorization violation" in str(self.last_error).lower()

    @property
    def max_body_bytes(self) -> int:
        return self._nats.max_payload - HEADER_ROOM_BYTES

    @property
    def server_info(self) -> dict[str, Any]:
        return self._nats.server_info

    def check_server_version(self) -> None:
        version = self._nats.connected_server_version
        if (version.major, version.minor) < OLDEST_SERVER:
            found = f"{version.major}.{version.minor}.{version.patch}"
            raise BusError(f"NATS at {self.address} is version {found}. {UPGRADE_SERVER}")

    def new_inbox(self) -> str:
        return self._nats.new_inbox()

    async def publish(
        self, subject: str, body: bytes, *, reply: str = "", headers: dict[str, str] | None = None
    ) -> None:
        self._check_sendable(subject, body)
        if not self._nats.publish_at_once(subject, body, reply, headers):
            with _Guard(subject):
                await self._nats.publish(subject, body, reply, headers)

    async def publish_best_effort(
        self, subject: str, body: bytes, *, headers: dict[str, str] | None = None
    ) -> None:
        """Publish something whose loss mends itself, such as an acknowledgement or a reply."""
        with contextlib.suppress(BusError):
            await self.publish(subject, body, headers=headers)

    async def request(
        self,
        subject: str,
        body: bytes = b"",
        *,
        headers: dict[str, str] | None = None,
        timeout: float = REQUEST_SECONDS,
    ) -> bytes:
        [reply] = await self._exchange([(subject, body, headers)], timeout)
        return reply

    def unless_denied(self, subject: str) -> contextlib.AbstractAsyncContextManager[None]:
        """Around a publish and the wait for its answers, which then ends in `Denied` if it was."""
        return self._denials.raised("publish", subject)

    async def jetstream_request(
        self, subject: str, body: bytes = b"", headers: dict[str, str] | None = None
    ) -> Any:
        """A request that JetStream answers."""
        return _jetstream_answer(subject, await self.request(subject, body, headers=headers))

    async def publish_acked(
        self, subject: str, body: bytes, *, after: int | None = None, headers: dict[str, str] | None = None
    ) -> int:
        """Publish into a stream and return the sequence. `after` is the subject's last one, 0 for none."""
        if after is not None:
            headers = {**(headers or {}), _AFTER: str(after)}
        interrupted = self.interrupted
        try:
            answer = await self.jetstream_request(subject, body, headers)
        except BusError as error:
            if self.connected and not interrupted.done():
                self.failing_writes.note_failure(subject, error)
            raise
        self.failing_writes.note_success(subject)
        return _sequence_in(subject, answer)

    async def publish_all_acked(self, messages: Sequence[tuple[str, bytes, int]]) -> list[int]:
        """`publish_acked` for each subject, body and `after`, at once. After a failure, any may be stored.

        It spares each its own task, timer and wake-up, which cost more than the sending.
        """
        if len(messages) == 1:
            [(subject, body, after)] = messages
            return [await self.publish_acked(subject, body, after=after)]
        requests = [(subject, body, {_AFTER: str(after)}) for subject, body, after in messages]
        answers = zip(requests, await self._exchange(requests, REQUEST_SECONDS), strict=True)
        return [_sequence_in(subject, _jetstream_answer(subject, raw)) for (subject, _, _), raw in answers]

    def subscription(
        self, subject: str, receive: Callable[[Msg], Awaitable[None]], queue: str = ""
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """`receive` gets one message at a time. It outlives reconnects, and ends in `Denied` if it was."""
        limit = SUBSCRIPTION_BACKLOG_BYTES
        return self._subscribed(
            subject, lambda: self._nats.subscribe(subject, queue, receive, pending_bytes_limit=limit)
        )

    def listening(
        self, subject: str, receive: Callable[[Msg], None], queue: str = ""
    ) -> contextlib.AbstractAsyncContextManager[None]:
        """A cheaper `subscription`, for a `receive` that does not block."""
        return self._subscribed(subject, lambda: self._nats.listen(subject, receive, queue))

    @contextlib.asynccontextmanager
    async def _subscribed(
        self, subject: str, subscribe: Callable[[], Awaitable[Subscription]]
    ) -> AsyncIterator[None]:
        async with self._denials.raised("subscription", subject):
            with _Guard(subject):
                subscription = await subscribe()
            try:
                yield
            finally:
                with contextlib.suppress(nats.errors.Error):
                    await subscription.unsubscribe()

    async def _exchange(
        self, requests: Sequence[tuple[str, bytes, dict[str, str] | None]], seconds: float
    ) -> list[bytes]:
        """The body of the first reply to each subject, body and headers."""
        self._denials.check_inbox()
        exchange = Exchange([subject for subject, _, _ in requests])
        waiting = self._requests or await self._listen_for_replies(exchange.subjects[0])
        reply_subjects = waiting.expect(exchange)
        timer = asyncio.get_running_loop().call_later(seconds, exchange.time_out)
        try:
            for (subject, body, headers), reply in zip(requests, reply_subjects, strict=True):
                await self.publish(subject, body, reply=reply, headers=headers)
            if error := await exchange.over:
                raise error
        finally:
            timer.cancel()
            waiting.forget(reply_subjects)
        bodies = []
        for position, subject in enumerate(exchange.subjects):
            answer = exchange.replies[position]
            if answer.headers and answer.headers.get("Status") == _NO_RESPONDERS:
                raise NoResponders(f"nothing listens on {subject}")
            bodies.append(answer.data)
        return bodies

    async def _listen_for_replies(self, first_subject: str) -> Requests:
        self._check_sendable(first_subject, b"")
        requests = self._requests = Requests(self.new_inbox())
        try:
            with _Guard(first_subject):
                await self._nats.listen(requests.subscription_subject, requests.receive)
        except BaseException:
            self._requests = None
            raise
        return requests

    def _check_sendable(self, subject: str, body: bytes) -> None:
        if not self._nats.is_connected:
            raise BusError(f"not connected to NATS at {self.address}")
        if len(body) > self.max_body_bytes:
            raise Refused(f"{subject}: {len(body)} bytes is more than NATS's max_payload allows", 0)

    @contextlib.contextmanager
    def _attempts(self, gives_up_if_refused: bool) -> Iterator[None]:
        """Only an exception from the error callback ends nats-py's attempts at a first connection."""
        task = asyncio.current_task()
        assert task
        cancellations = task.cancelling()

        def check(error: Exception) -> None:
            if task.cancelling() > cancellations:  # It came with the attempt's failure, and was swallowed.
                raise asyncio.CancelledError
            if gives_up_if_refused and self.refused_us:
                raise BusError(str(error))

        self._check_attempt = check
        try:
            yield
        finally:
            self._check_attempt = None

    async def _note_error(self, error: Exception) -> None:
        denial_of = self._denials.note(error)
        if self._requests:
            self._requests.fail(denial_of)
        if not self.refused_us or self.connected:  # The hang-up that follows a refusal says less.
            self.last_error = error
        if self._check_attempt:
            self._check_attempt(error)
        now = time.monotonic()
        self._reported = {text: at for text, at in self._reported.items() if at > now - REPEAT_SECONDS}
        if self._on_error and repr(error) not in self._reported:
            self._reported[repr(error)] = now
            self._on_error(error)

    async def _note_interruption(self) -> None:
        self.last_error = None
        self._denials.forget()
        self.failing_writes = FailingWrites()
        self.streams_seen.clear()
        broken, self.interrupted = self.interrupted, asyncio.get_running_loop().create_future()
        broken.set_result(None)

    async def _note_closing(self) -> None:
        if not self.closed.done():
            self.closed.set_result(None)


class _Guard:
    """Around a call of nats-py, whose errors become ours."""

    __slots__ = ("_cancellations", "_subject", "_task")

    def __init__(self, subject: str) -> None:
        task = asyncio.current_task()
        assert task
        self._subject, self._task, self._cancellations = subject, task, task.cancelling()

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        # nats-py, and asyncio.wait_for before Python 3.12, can swallow a cancellation.
        if self._task.cancelling() > self._cancellations:
            raise asyncio.CancelledError
        if isinstance(error, nats.errors.Error | OSError):
            raise BusError(f"{self._subject}: {error}") from error


def _jetstream_answer(subject: str, raw: bytes) -> dict[str, Any]:
    try:
        answer = dict(orjson.loads(raw))
    except (ValueError, TypeError):  # Any subscriber of a stream's subject can answer first.
        raise BusError(f"{subject}: the answer was not JetStream's") from None
    if isinstance(error := answer.get("error"), dict):
        code, message = error.get("err_code", 0), f"{subject}: {error.get('description')}"
        if code in _MISMATCH_CODES:
            raise SequenceConflict(message)
        raise NoResponders(message) if code in _MISSING_CODES else Refused(message, code)
    return answer


def _sequence_in(subject: str, answer: dict[str, Any]) -> int:
    sequence = answer.get("seq")
    if not isinstance(sequence, int):
        raise BusError(f"{subject}: the answer was not JetStream's")
    return sequence

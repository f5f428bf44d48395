"""Running cells of code in a sandbox, and the contexts that keep their state."""

import asyncio
import base64
import contextlib
import inspect
import io
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Any, Self, TypedDict
from urllib.parse import quote

import aiohttp

from sandfleet.client.agent_link import CONNECT_SECONDS, SILENCE_SECONDS, AgentLink, Message
from sandfleet.client.options import check_known
from sandfleet.messages.errors import Code, SandfleetError

DEFAULT_TIMEOUT_SECONDS = 600
MAX_KEPT_BYTES = 64 << 20
TEXT_FORMATS = ("text", "html", "markdown", "latex", "svg", "javascript")
BINARY_FORMATS = ("png", "jpeg", "pdf")


@dataclass(frozen=True)
class CodeContext:
    """A session in one language, whose variables last from one cell to the next."""

    id: str
    language: str
    cwd: str

    @classmethod
    def of(cls, message: Message) -> Self:
        return cls(str(message["id"]), str(message["language"]), str(message["cwd"]))


@dataclass(frozen=True)
class CodeResult:
    """Something that a cell displayed or ended with, in each format that it has."""

    is_main: bool = False
    """Whether it is the value of the cell's last expression."""
    text: str | None = None
    html: str | None = None
    markdown: str | None = None
    latex: str | None = None
    svg: str | None = None
    javascript: str | None = None
    png: bytes | None = field(default=None, repr=False)
    jpeg: bytes | None = field(default=None, repr=False)
    pdf: bytes | None = field(default=None, repr=False)
    json: Any = None
    data: dict[str, list[Any]] | None = None
    """A DataFrame's columns."""
    chart: dict[str, Any] | None = None
    """What a matplotlib figure shows: its `type`, `title` and `elements`, and its axes."""
    extra: dict[str, Any] = field(default_factory=dict)
    """Other formats, by their MIME types."""

    @classmethod
    def of(cls, message: Message) -> Self:
        """A cell can display anything under any type, so a format that is not what it says is left out."""
        kinds = dict.fromkeys(TEXT_FORMATS, str) | dict.fromkeys(("data", "chart", "extra"), dict)
        formats = {name: message[name] for name, kind in kinds.items() if isinstance(message.get(name), kind)}
        for name in BINARY_FORMATS:
            with contextlib.suppress(KeyError, TypeError, ValueError):
                formats[name] = base64.b64decode(message[name])
        return cls(bool(message.get("is_main_result")), json=message.get("json"), **formats)


@dataclass(frozen=True)
class CodeError:
    """The error that ended a cell."""

    name: str
    value: str
    traceback: str


@dataclass(frozen=True)
class Execution:
    """What a cell gave. Whatever went to a callback is not in it, except for the `error`."""

    stdout: str
    stderr: str
    results: list[CodeResult]
    error: CodeError | None
    execution_count: int | None

    @property
    def text(self) -> str | None:
        """The value of the cell's last expression, as text."""
        return next((result.text for result in self.results if result.is_main), None)


class CellOptions(TypedDict, total=False):
    language: Annotated[str | None, "Run it in this language's default context. By default python."]
    env: Annotated[dict[str, str] | None, "A variable to set, for this cell only."]


class CodeOptions(CellOptions, total=False):
    context: Annotated[CodeContext | str | None, "Run it in this context, or in the one with this id."]
    timeout_seconds: Annotated[float | None, "When to interrupt it. By default 600 seconds; None for never."]
    on_stdout: Annotated[Callable[[str], object] | None, "Gets stdout as it comes, instead of the result."]
    on_stderr: Annotated[Callable[[str], object] | None, "Gets stderr as it comes, instead of the result."]
    on_result: Annotated[Callable[[CodeResult], object] | None, "Gets each result as it comes, likewise."]
    on_error: Annotated[Callable[[CodeError], object] | None, "Gets the cell's error as it comes."]


class AsyncContexts:
    """A sandbox's contexts. Each language has a default one, and there can be 32 more."""

    def __init__(self, agent: AgentLink) -> None:
        self._agent = agent

    async def create(self, *, language: str | None = None, cwd: str | None = None) -> CodeContext:
        """Makes a context for a `language`, by default Python, in the folder `cwd`, by default the home.

        Its first cell makes a missing folder. Raises `invalid` for a missing language, and `overloaded`
        at the limit.
        """
        answer = await self._agent.call("contexts", {"language": language, "cwd": cwd})
        with _understanding():
            return CodeContext.of(answer)

    async def restart(self, context: CodeContext | str) -> None:
        """Ends the cell that runs in a `context`, and discards its state. Raises `not_found`."""
        async with self._agent.request("POST", f"{_path_of(context)}/restart"):
            pass

    async def remove(self, context: CodeContext | str) -> None:
        """Like `restart`, and deletes the `context`. A default one is made again when it is needed."""
        async with self._agent.request("DELETE", _path_of(context)):
            pass

    async def list(self) -> list[CodeContext]:
        """Returns the default contexts, and then the others in the order in which they were made."""
        answer = await self._agent.fetch("GET", "contexts")
        with _understanding():
            return [CodeContext.of(each) for each in answer]


async def run_code(agent: AgentLink, code: str, options: CodeOptions) -> Execution:
    check_known(options, CodeOptions)
    seconds = options.get("timeout_seconds", DEFAULT_TIMEOUT_SECONDS)
    if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
        raise SandfleetError(Code.INVALID, "timeout_seconds: must be above 0, or None")
    context = options.get("context")
    request = {
        "code": code,
        "language": options.get("language"),
        "context_id": None if context is None else _id_of(context),
        "env_vars": options.get("env"),
    }
    try:
        async with asyncio.timeout(seconds) as limit, contextlib.aclosing(_lines(agent, request)) as lines:
            return await _collect(lines, options)
    except TimeoutError:
        if not limit.expired():  # A callback's own.
            raise
        raise SandfleetError(Code.TIMEOUT, f"the cell was interrupted after {seconds:g} s") from None


async def _collect(lines: AsyncIterator[bytes], options: CodeOptions) -> Execution:
    kept: dict[str, list[Any]] = {"stdout": [], "stderr": [], "result": [], "error": []}
    count, size = None, 0
    async for line in lines:
        with _understanding():
            message = json.loads(line)  # Unlike orjson, it takes the lone surrogates that JavaScript allows.
            kind, item = str(message["type"]), _item_in(message)
        count = message.get("execution_count", count)
        if item is None:
            continue
        listener: Any = options.get(f"on_{kind}")
        if listener and inspect.isawaitable(called := listener(item)):
            await called
        if not listener or kind == "error":
            kept[kind].append(item)
            if (size := size + len(line)) > MAX_KEPT_BYTES:
                advice = "take it with on_stdout, on_stderr and on_result"
                raise SandfleetError(Code.INVALID, f"the output is over {MAX_KEPT_BYTES >> 20} MiB: {advice}")
    error = kept["error"][-1] if kept["error"] else None
    return Execution("".join(kept["stdout"]), "".join(kept["stderr"]), kept["result"], error, count)


def _item_in(message: Message) -> str | CodeResult | CodeError | None:
    match message["type"]:
        case "stdout" | "stderr":
            return str(message["text"])
        case "result":
            return CodeResult.of(message)
        case "error":
            return CodeError(str(message["name"]), str(message["value"]), str(message["traceback"]))
    return None


async def _lines(agent: AgentLink, request: Message) -> AsyncGenerator[bytes]:
    try:
        body = json.dumps(request, ensure_ascii=False).encode()
    except (TypeError, ValueError) as error:
        raise SandfleetError(Code.INVALID, f"the request cannot be sent as JSON: {error}") from None
    # A cell that waits for its turn in the context gets no sign of life until it begins.
    patience = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS)
    headers, pending = {"Content-Type": "application/json"}, bytearray()
    async with agent.request(
        "POST", "execute", data=io.BytesIO(body), headers=headers, timeout=patience
    ) as response:
        while chunk := await _next_chunk(response):
            pending += chunk
            if b"\n" in chunk:
                *whole, pending = pending.split(b"\n")
                for line in whole:
                    yield bytes(line)
            if len(pending) > MAX_KEPT_BYTES:
                raise SandfleetError(Code.INVALID, f"a result is over {MAX_KEPT_BYTES >> 20} MiB")


async def _next_chunk(response: aiohttp.ClientResponse) -> bytes:
    try:
        async with asyncio.timeout(SILENCE_SECONDS):
            return await response.content.readany()
    except TimeoutError:
        raise SandfleetError(Code.UNAVAILABLE, f"the agent has been silent for {SILENCE_SECONDS} s") from None


@contextlib.contextmanager
def _understanding() -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, RecursionError):
        raise SandfleetError(Code.UNAVAILABLE, "the agent's answer is malformed") from None


def _id_of(context: CodeContext | str) -> str:
    context_id = context.id if isinstance(context, CodeContext) else context
    # An empty id would mean the default context, and dots another path.
    if not isinstance(context_id, str) or not context_id.strip("."):
        raise SandfleetError(Code.INVALID, "context: must be a context or its id")
    return context_id


def _path_of(context: CodeContext | str) -> str:
    return f"contexts/{quote(_id_of(context), safe='', errors='replace')}"

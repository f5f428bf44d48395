"""Calls to one firewall, all on the one connection over which it has named its Pod.

It uses h11 directly, since a push is part of a claim, and a claimer holds a connection for each sandbox.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import h11
import orjson

from sandfleet.egress import wire
from sandfleet.egress.encryption import encrypt
from sandfleet.egress.pod import CONTROL_PORT
from sandfleet.envd.dial import Dial
from sandfleet.envd.signing import SIGNATURE_HEADER, Signer

CALL_SECONDS = 5
MAX_ANSWER_BYTES = 2**20
MAX_MESSAGE_CHARS = 300


class FirewallError(Exception):
    """Nothing answers yet, or another Pod does, or the connection broke."""


class FirewallRefused(FirewallError):
    """The same call would fail again."""


@asynccontextmanager
async def connect(
    host: str, pod_uid: str, *, port: int = CONTROL_PORT, dial: Dial | None = None
) -> AsyncIterator["FirewallConnection"]:
    """Enters once the firewall there has reported `pod_uid`. Another Pod may have the address by now."""
    async with _reaching(CALL_SECONDS):
        if dial:
            reader, writer = await asyncio.open_connection(sock=await dial(host, port))
        else:
            reader, writer = await asyncio.open_connection(host, port)
    try:
        firewall = FirewallConnection(reader, writer, pod_uid)
        await firewall.read_status()
        yield firewall
    finally:
        writer.transport.abort()


class FirewallConnection:
    status: wire.Status
    """As of its last answer."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, pod_uid: str) -> None:
        self._reader, self._writer, self._pod_uid = reader, writer, pod_uid
        self._http = h11.Connection(h11.CLIENT)

    async def read_status(self) -> None:
        self._note_status((await self._call("GET", wire.CONFIGURATION_PATH))[1])

    async def push(self, signer: Signer, push: wire.Push) -> bool:
        """True once it is in force. False if the firewall has a later one, which `status` then shows."""
        try:
            body = encrypt(orjson.dumps(push), self.status["publicKey"])
        except ValueError:
            raise FirewallError("the firewall's public key is malformed") from None
        if len(body) > wire.MAX_PUSH_BYTES:
            raise FirewallRefused(f"its rules and policies take over {wire.MAX_PUSH_BYTES >> 10} KiB")
        is_taken, answer = await self._call("PUT", wire.CONFIGURATION_PATH, body, signer)
        self._note_status(answer)
        return is_taken

    async def denials(self, signer: Signer, query: wire.DenialsQuery) -> wire.Denials | None:
        """None if another caller waits for the unreported ones."""
        body, seconds = orjson.dumps(query), query["waitSeconds"] + CALL_SECONDS
        is_ours, answer = await self._call("POST", wire.DENIALS_PATH, body, signer, seconds)
        if not is_ours:
            return None
        match answer:
            case {"denials": list(denials), "dropped": int(dropped)}:
                return {"denials": denials, "dropped": dropped}
        raise FirewallRefused("the firewall's answer has no denials")

    def _note_status(self, answer: Any) -> None:
        match answer:
            case {
                "podUid": self._pod_uid,
                "publicKey": str(key),
                "revision": int(revision),
                "stamp": dict(stamp),
            } if all(isinstance(version, int) for version in stamp.values()):
                self.status = {
                    "podUid": self._pod_uid,
                    "publicKey": key,
                    "revision": revision,
                    "stamp": stamp,
                }
            case _:
                raise FirewallError(f"what answers is not the firewall of Pod {self._pod_uid}")

    async def _call(
        self,
        method: str,
        path: str,
        body: bytes = b"",
        signer: Signer | None = None,
        seconds: float = CALL_SECONDS,
    ) -> tuple[bool, Any]:
        """Whether the answer was 200 and not 409, and its body."""
        headers = [("Host", "firewall"), ("Content-Length", str(len(body)))]
        if signer:
            headers.append((SIGNATURE_HEADER, signer.sign(path, self._pod_uid, body)))
        async with _reaching(seconds):
            if self._http.our_state is not h11.IDLE:
                self._http.start_next_cycle()
            events = (
                h11.Request(method=method, target=path, headers=headers),
                h11.Data(body),
                h11.EndOfMessage(),
            )
            self._writer.write(b"".join(self._http.send(event) or b"" for event in events))
            code, text = await self._receive()
        answer = None
        with suppress(orjson.JSONDecodeError):
            answer = orjson.loads(text)
        if code in (200, 409):
            return code == 200, answer
        cause = (
            printable(str(answer.get("message", "")), MAX_MESSAGE_CHARS) if isinstance(answer, dict) else ""
        )
        kind = FirewallRefused if signer and 400 <= code < 500 else FirewallError
        raise kind(f"the firewall answered {code}: {cause}")

    async def _receive(self) -> tuple[int, bytearray]:
        code, body = 0, bytearray()
        while not isinstance(event := self._http.next_event(), h11.EndOfMessage):
            if event is h11.NEED_DATA:
                self._http.receive_data(await self._reader.read(1 << 16))
            elif isinstance(event, h11.Response):
                code = event.status_code
            elif isinstance(event, h11.Data) and len(body) + len(event.data) <= MAX_ANSWER_BYTES:
                body += event.data
            else:
                raise FirewallError("the firewall's answer is malformed or too long")
        return code, body


def printable(text: str, limit: int) -> str:
    """For text that came from beside a sandbox."""
    return "".join(char if char.isprintable() else "?" for char in text[:limit])


@asynccontextmanager
async def _reaching(seconds: float) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise FirewallError(f"the firewall did not answer within {seconds:g} s") from None
    except OSError as error:
        raise FirewallError(f"cannot reach the firewall: {error}") from None
    except h11.ProtocolError:
        raise FirewallError("the connection to the firewall broke") from None

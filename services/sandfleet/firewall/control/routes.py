"""What each route does."""

import json
from collections.abc import Iterator
from contextlib import contextmanager

import h11

from sandfleet.egress import wire
from sandfleet.envd.signing import SIGNATURE_HEADER, Verifier
from sandfleet.firewall.control.http import Connection, Refusal
from sandfleet.firewall.enforcer import Enforcer
from sandfleet.firewall.kernel.nftables import NftablesError
from sandfleet.firewall.kernel.packet_filter import PacketFilter
from sandfleet.firewall.logs import log_event

READY_SECONDS = 25
MAX_WAIT_SECONDS = 300


class Routes:
    def __init__(self, enforcer: Enforcer, packets: PacketFilter, verifier: Verifier) -> None:
        self._enforcer = enforcer
        self._packets = packets
        self._verifier = verifier
        self._has_waiter = False

    async def handle(self, connection: Connection, request: h11.Request, body: bytes) -> tuple[int, object]:
        match request.method, request.target.decode():
            case b"GET", wire.READY_PATH:
                await connection.wait_for(self._enforcer.is_configured, READY_SECONDS)
                if not self._enforcer.is_configured.is_set():
                    raise Refusal(503, "the claimer has not sent this sandbox's network rules yet")
                return 200, {}
            case b"GET", wire.CONFIGURATION_PATH:
                return 200, self._enforcer.status
            case b"PUT", wire.CONFIGURATION_PATH:
                self._check_signature(connection, request, body)
                return self._take(body)
            case b"POST", wire.DENIALS_PATH:
                self._check_signature(connection, request, body)
                return 200, await self._denials(connection, body)
        raise Refusal(404, "there is no such route")

    def _check_signature(self, connection: Connection, request: h11.Request, body: bytes) -> None:
        signatures = dict(request.headers).get(SIGNATURE_HEADER.lower().encode(), b"").decode("latin-1")
        if not self._verifier.accepts(
            signatures, request.target.decode(), self._enforcer.status["podUid"], body
        ):
            raise Refusal(
                401, f"not signed for this Pod by any of the keys {', '.join(self._verifier.key_ids)}"
            )
        connection.has_signed = True

    def _take(self, body: bytes) -> tuple[int, object]:
        try:
            with _refusing_bad_input():
                is_taken = self._enforcer.take(json.loads(self._enforcer.key.decrypt(body)))
        except (NftablesError, OSError) as error:
            log_event("cannot enforce a configuration", "error", reason=str(error))
            raise Refusal(500, str(error)) from None
        return 200 if is_taken else 409, self._enforcer.status

    async def _denials(self, connection: Connection, body: bytes) -> wire.Denials:
        with _refusing_bad_input():
            query: wire.DenialsQuery = json.loads(body)
            unreported, seconds = query["unreported"], min(MAX_WAIT_SECONDS, float(query["waitSeconds"]))
        denials = self._enforcer.context.denials
        if unreported and seconds > 0:
            if self._has_waiter:
                raise Refusal(409, "another caller waits for denials")
            self._has_waiter = True
            try:
                await connection.wait_for(denials.has_unreported, seconds)
            finally:
                self._has_waiter = False
        self._packets.collect_denials()
        return denials.read(unreported=unreported)


@contextmanager
def _refusing_bad_input() -> Iterator[None]:
    try:
        yield
    except KeyError as error:
        raise Refusal(400, f"the field {error} is missing") from None
    except (TypeError, AttributeError):
        raise Refusal(400, "a field has the wrong type") from None
    except ValueError as error:
        raise Refusal(400, str(error)) from None

"""Initialisation, and the tokens that each request needs after it."""

import asyncio
import hmac
import secrets
import time
from dataclasses import dataclass

from aiohttp import web

from sandfleet.agent.http.bodies import json_response, read_body
from sandfleet.agent.http.errors import Failure
from sandfleet.agent.http.json_fields import Fields
from sandfleet.agent.logs import log_event
from sandfleet.envd import pauses, snapshots, tunnel
from sandfleet.envd.identity import ACCESS_TOKEN_HEADER, TRAFFIC_TOKEN_HEADER, Identity
from sandfleet.envd.messages import MAX_SIGNED_BODY_BYTES
from sandfleet.envd.preparation import PREPARE_PATH, Stage
from sandfleet.envd.signed_urls import EXPIRED_MESSAGE, SignedUrl
from sandfleet.envd.signing import SIGNATURE_HEADER, Verifier

OPEN_PATHS = (
    "/health",
    "/init",
    tunnel.TUNNEL_PATH,
    snapshots.SAVE_PATH,
    snapshots.RESTORE_PATH,
    pauses.FREEZE_PATH,
    PREPARE_PATH,
)


@dataclass(frozen=True, repr=False)
class _Init:
    sandbox_id: str
    access_token: str
    traffic_token: str
    variables: dict[str, str]


class Authenticator:
    """Takes the claimer's signed /init, and checks each later request against its tokens."""

    def __init__(self, pod_uid: str, verifier: Verifier) -> None:
        self._pod_uid = pod_uid
        self._verifier = verifier
        self._boot = secrets.token_hex(8)
        self._init: _Init | None = None
        self.initialised = asyncio.Event()
        self.is_paused = False
        self.stage: Stage | None = None  # Of its preparation, if it has one.
        self.template_variables: dict[str, str] = {}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/health", self._health),
            web.post("/init", self._initialise),
            web.get("/envs", self._envs),
        ]

    @property
    def identity(self) -> Identity:
        return Identity(
            self._pod_uid,
            self._boot,
            self._init is not None,
            tunnels=True,
            snapshots=True,
            paused=self.is_paused,
            stage=self.stage or "",
        )

    @property
    def variables(self) -> dict[str, str]:
        """What init adds to the environment of commands and code."""
        if not self._init:
            return {}
        return {"E2B_SANDBOX": "true", "E2B_SANDBOX_ID": self._init.sandbox_id, **self._init.variables}

    def move_to(self, pod_uid: str, verifier: Verifier, boot: str) -> None:
        """For an agent that was restored in another Pod. It keeps its init."""
        self._pod_uid, self._verifier, self._boot = pod_uid, verifier, boot

    def admit(self, request: web.Request) -> None:
        """For any path but the open ones. Whatever is not named here needs the access token."""
        if not (init := self._init):
            raise Failure("unavailable", "the sandbox's agent is not initialised yet")
        if request.path == "/mount":
            return  # Its handler reads it through `signed_message`.
        if _carries(request, ACCESS_TOKEN_HEADER, init.access_token):
            return
        is_about_contexts = request.path == "/contexts" or request.path.startswith("/contexts/")
        if is_about_contexts and _carries(request, TRAFFIC_TOKEN_HEADER, init.traffic_token):
            return
        url = SignedUrl.from_request(request.method, request.query) if request.path == "/files" else None
        if not url:
            raise Failure("unauthenticated", f"{ACCESS_TOKEN_HEADER} is missing or is not this sandbox's")
        if not url.is_signed_with(init.access_token):
            raise Failure("unauthenticated", "invalid signature")
        if url.is_expired(time.time()):
            raise Failure("unauthenticated", EXPIRED_MESSAGE)

    def admit_gateway(self, request: web.Request) -> None:
        """For a tunnel, which a preview needs whether or not the agent has a token."""
        if self._init:
            expected = tunnel.proof(self._init.access_token, self.identity).encode()
            proofs = request.headers.get(tunnel.PROOF_HEADER, "").encode(errors="surrogatepass").split(b",")
            if any(hmac.compare_digest(proof, expected) for proof in proofs):
                return
        ticket = request.headers.get(SIGNATURE_HEADER, "")
        if not self._verifier.accepts(ticket, tunnel.TUNNEL_PATH, self._pod_uid, self._boot.encode()):
            raise Failure("unauthenticated", "only the gateway may open a tunnel")

    async def signed_message(self, request: web.Request) -> Fields:
        is_signed = request.headers.get(SIGNATURE_HEADER)
        body = await read_body(request, MAX_SIGNED_BODY_BYTES) if is_signed else b""
        self._require_signature(request, body)
        return Fields.parse(body)

    def admit_transfer(self, request: web.Request) -> None:
        """For a save or a restore, whose body is too long to be signed."""
        self._require_signature(request, snapshots.signed_text(self._boot, request.rel_url.raw_query_string))

    def _require_signature(self, request: web.Request, text: bytes) -> None:
        signatures = request.headers.get(SIGNATURE_HEADER, "")
        if not self._verifier.accepts(signatures, request.path, self._pod_uid, text):
            keys = ", ".join(self._verifier.key_ids)
            raise Failure("unauthenticated", f"not signed for Pod {self._pod_uid} by any of its keys: {keys}")

    async def _health(self, _: web.Request) -> web.Response:
        return web.Response(status=204)

    async def _initialise(self, request: web.Request) -> web.Response:
        message = await self.signed_message(request)
        init = _Init(
            message.text("sandboxId", required=True),
            message.text("accessToken", required=True),
            message.text("trafficToken"),
            message.variables("envVars"),
        )
        if self.stage not in (None, Stage.PREPARED):
            raise Failure("unavailable", "the sandbox is not prepared yet")
        if not self._init:
            self._init = init
            self.initialised.set()
            log_event("Initialised", sandbox=init.sandbox_id, variables=len(init.variables))
        elif init != self._init:
            raise Failure("already_exists", "the agent has had a different init")
        return web.Response(status=204)

    async def _envs(self, _: web.Request) -> web.Response:
        return json_response(self.template_variables | self.variables)


def _carries(request: web.Request, header: str, token: str) -> bool:
    given = request.headers.get(header, "").encode(errors="surrogatepass")
    return bool(token) and hmac.compare_digest(given, token.encode())

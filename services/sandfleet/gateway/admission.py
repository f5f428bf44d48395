"""Who may reach which port: the token's holder all, and a preview's viewer all but the agent's."""

import asyncio
import time
from dataclasses import replace
from enum import Enum, auto

from aiohttp import web
from yarl import URL

from sandfleet.envd.identity import ACCESS_TOKEN_HEADER, TRAFFIC_TOKEN_HEADER
from sandfleet.envd.signed_urls import SignedUrl
from sandfleet.gateway.address import Address, Refusal
from sandfleet.gateway.routes import ROUTE_WAIT_SECONDS, Routes
from sandfleet.messages.replies import State
from sandfleet.resources.keys.revocation import CLOSED
from sandfleet.resources.keys.signing import Keyring

MAX_SEARCHES = 256
SANDBOXES_PER_TURN = 200


class Caller(Enum):
    """Who an admitted request comes from."""

    OWNER = auto()
    SIGNER = auto()
    """Has a signed URL, which only an agent can hold to its path and its expiry."""
    VIEWER = auto()


class Admission:
    """A sandbox's first token needs nothing from its route, so it works before the claim is heard of."""

    def __init__(self, keys: Keyring, routes: Routes) -> None:
        self._keys = keys
        self._routes = routes
        self._searches = 0
        self._searching = asyncio.Lock()

    async def admit(self, request: web.BaseRequest, address: Address, generation: str) -> Caller:
        """`generation` is that of the sandbox's tokens."""
        if generation == CLOSED:
            raise no_token()
        sandbox, traffic_token = address.sandbox, request.headers.get(TRAFFIC_TOKEN_HEADER)
        if self._keys.admits(request.headers.get(ACCESS_TOKEN_HEADER, ""), sandbox, generation):
            return Caller.OWNER
        has_preview_token = self._keys.admits_preview(traffic_token or "", sandbox, generation)
        if address.is_agents:
            # The SDKs send /contexts no other token, and the agent starts nothing for it.
            if has_preview_token and address.first_segment == "contexts":
                return Caller.VIEWER
            if (signed := signed_url_in(request, address.first_segment)) and self._key_that_signed(
                signed, sandbox
            ):
                return Caller.SIGNER
            raise no_token()
        previews = await self._previews_of(sandbox)  # Which also says whether viewers reach loopback.
        if has_preview_token or previews == "public":
            return Caller.VIEWER
        if previews or traffic_token is not None:
            raise Refusal(403, f"{TRAFFIC_TOKEN_HEADER} is missing or is not this sandbox's preview token")
        raise no_token()

    async def sandbox_that_signed(self, signed: SignedUrl) -> str:
        """The URL names none, so every token is tried: one search at a time, with turns for other work."""
        if self._searches >= MAX_SEARCHES:
            raise Refusal(503, f"{MAX_SEARCHES} signed URLs are being looked up already")
        self._searches += 1
        try:
            async with self._searching:
                for count, sandbox in enumerate(self._routes.with_agent(), 1):
                    if self._key_that_signed(signed, sandbox):
                        return sandbox
                    if count % SANDBOXES_PER_TURN == 0:
                        await asyncio.sleep(0)
        finally:
            self._searches -= 1
        raise Refusal(401, "the signature is not that of any sandbox")

    def with_first_tokens(self, request: web.BaseRequest, address: Address, generation: str) -> Address:
        """An agent keeps the tokens that it was first given, so it gets those for valid later ones."""
        if not generation:
            return address
        keys, sandbox, tokens = self._keys, address.sandbox, []
        for header, admits, first in (
            (ACCESS_TOKEN_HEADER, keys.admits, keys.token),
            (TRAFFIC_TOKEN_HEADER, keys.admits_preview, keys.preview_token),
        ):
            given = request.headers.get(header, "")
            key_id = keys.key_id_in(given)
            # Emptied otherwise, or a revoked token would pass along with a valid lesser one.
            tokens.append(
                (header, first(sandbox, key_id) if key_id and admits(given, sandbox, generation) else "")
            )
        target, signed = address.target, signed_url_in(request, address.first_segment)
        if signed and address.is_agents:
            key_id = self._key_that_signed(signed, sandbox)
            signature = signed.signature_for(keys.token(sandbox, key_id)) if key_id else ""
            target = URL(target, encoded=True).update_query(signature=signature).raw_path_qs
        return replace(address, target=target, agent_tokens=tuple(tokens))

    def _key_that_signed(self, signed: SignedUrl, sandbox: str) -> str | None:
        generation = self._routes.token_generation(sandbox)
        for key_id in self._keys.key_ids:
            if signed.is_signed_with(self._keys.token(sandbox, key_id, generation)):
                return key_id
        return None

    async def _previews_of(self, sandbox: str) -> str | None:
        """Nobody knows the id of a warm sandbox, so a request for one means that its claim is on the way."""
        give_up_at = time.monotonic() + ROUTE_WAIT_SECONDS
        while (route := self._routes.get(sandbox)) and route.owner is None and route.state != State.ENDED:
            if (remaining := give_up_at - time.monotonic()) <= 0:
                break
            await self._routes.wait_for_change(sandbox, remaining)
        return route.previews if route else None


def signed_url_in(request: web.BaseRequest, first_segment: str) -> SignedUrl | None:
    return SignedUrl.from_request(request.method, request.query) if first_segment == "files" else None


def no_token() -> Refusal:
    return Refusal(401, f"{ACCESS_TOKEN_HEADER} is missing or is not this sandbox's token")

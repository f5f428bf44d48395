"""E2B's calls about secrets."""

from aiohttp import web
from pydantic import Field

from sandfleet.client import SecretInfo
from sandfleet.e2b_api.bodies import Body
from sandfleet.e2b_api.caller import Caller
from sandfleet.e2b_api.errors import ApiError, unsupported
from sandfleet.e2b_api.listing import MAX_LIMIT, limit_in
from sandfleet.e2b_api.snapshots import request_id
from sandfleet.kube import Json
from sandfleet.messages.labels import quoted
from sandfleet.messages.secrets import (
    CreateSecretRequest,
    SecretReply,
    SecretsReply,
    SecretsRequest,
    is_secret_reference,
)


class NewVersion(Body):
    value: str = Field(repr=False)
    metadata: dict[str, str] | None = None


class NewSecret(NewVersion):
    name: str
    randomized_placeholder: bool = False


class Secrets:
    """They are the owner's, whichever namespace its key is for."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._secrets = caller.client.secrets

    async def create_secret(self, request: web.Request) -> web.Response:
        body = NewSecret.parse(await request.read())
        if repeatable := request_id(self._caller.namespace, request.headers.get("Idempotency-Key")):
            fields = body.model_dump(include=set(NewSecret.model_fields)) | {"requestId": repeatable}
            asked = CreateSecretRequest.check(fields)
            made = (await self._caller.link.ask("create-secret", asked, SecretReply)).secret
        else:
            made = await self._secrets.create(
                body.name,
                body.value,
                metadata=body.metadata,
                randomized_placeholder=body.randomized_placeholder,
            )
        return web.json_response(_view(made), status=201)

    async def update_secret(self, request: web.Request) -> web.Response:
        body = NewVersion.parse(await request.read())
        updated = await self._secrets.update(_reference(request), body.value, metadata=body.metadata)
        return web.json_response(_view(updated, with_placeholder=False))

    async def describe_secret(self, request: web.Request) -> web.Response:
        _refuse_other_parameters(request, "includePlaceholder")
        wanted = request.query.get("includePlaceholder", "true").lower()
        if wanted not in ("true", "false"):
            raise ApiError(400, "includePlaceholder: must be true or false")
        found = await self._secrets.get(_reference(request))
        return web.json_response(_view(found, with_placeholder=wanted == "true"))

    async def list_secrets(self, request: web.Request) -> web.Response:
        _refuse_other_parameters(request, "limit", "nextToken")
        limit = limit_in(request.query.get("limit", str(MAX_LIMIT)))
        asked = SecretsRequest.check({"limit": limit, "pageToken": request.query.get("nextToken")})
        page = await self._caller.link.ask("secrets", asked, SecretsReply)
        headers = {"X-Next-Token": page.next_page_token} if page.next_page_token else {}
        return web.json_response([_view(each) for each in page.secrets], headers=headers)

    async def delete_secret(self, request: web.Request) -> web.Response:
        await self._secrets.delete(_reference(request))
        return web.Response(status=204)


def _reference(request: web.Request) -> str:
    if not is_secret_reference(text := request.match_info["id"]):
        raise ApiError(404, "no secret can have that name or id")
    return text


def _refuse_other_parameters(request: web.Request, *known: str) -> None:
    if unknown := sorted(set(request.query).difference(known)):
        raise unsupported(f"the parameter {quoted(unknown[0])}")


def _view(secret: SecretInfo, *, with_placeholder: bool = True) -> Json:
    fields = secret.plain()
    fields |= {"secretID": fields.pop("id"), "currentVersion": fields.pop("version")}
    return {name: value for name, value in fields.items() if with_placeholder or name != "placeholder"}

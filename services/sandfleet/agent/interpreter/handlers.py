"""/execute and /contexts. The traffic token opens /contexts, so nothing there may start a process."""

import asyncio
import uuid
from functools import partial

from aiohttp import web

from sandfleet.agent.auth import Authenticator
from sandfleet.agent.http.bodies import StreamedResponse, json_response, read_body
from sandfleet.agent.http.errors import Failure, invalid
from sandfleet.agent.http.json_fields import Fields
from sandfleet.agent.interpreter.context import LANGUAGE, Context
from sandfleet.agent.interpreter.kernel import Kernel, require_jupyter
from sandfleet.agent.system.children import Children
from sandfleet.agent.system.users import User

MAX_CONTEXTS = 32
DEFAULT_CONTEXT = "default"


class InterpreterHandlers:
    def __init__(self, auth: Authenticator, user: User, children: Children, tasks: asyncio.TaskGroup) -> None:
        self._auth = auth
        self._user = user
        self._tasks = tasks
        self._new_kernel = partial(Kernel, children, user)
        self._contexts: dict[str, Context] = {}
        self._add(DEFAULT_CONTEXT, "")

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/execute", self._execute),
            web.post("/contexts", self._create),
            web.get("/contexts", self._list),
            web.post("/contexts/{id}/restart", self._restart),
            web.delete("/contexts/{id}", self._remove),
        ]

    async def warm_up(self) -> None:
        await self._contexts[DEFAULT_CONTEXT].ready_kernel()

    async def _execute(self, request: web.Request) -> web.StreamResponse:
        message = await _read_request(request)
        context = self._context(message.text("context_id") or DEFAULT_CONTEXT)
        code, cell_variables = message.text("code"), message.variables("env_vars")
        async with StreamedResponse(request, "application/x-ndjson") as download:
            await context.run(code, self._auth.variables, cell_variables, download.write, self._tasks)
        return download.response

    async def _create(self, request: web.Request) -> web.Response:
        message = await _read_request(request)
        if len(self._contexts) >= MAX_CONTEXTS:
            raise Failure("resource_exhausted", f"{MAX_CONTEXTS} contexts exist, which is the limit")
        return json_response(self._add(str(uuid.uuid4()), message.text("cwd")).description())

    async def _list(self, _: web.Request) -> web.Response:
        return json_response([context.description() for context in self._contexts.values()])

    async def _restart(self, request: web.Request) -> web.Response:
        self._context(request.match_info["id"]).stop_kernel()
        return web.Response(status=204)

    async def _remove(self, request: web.Request) -> web.Response:
        context = self._context(request.match_info["id"])
        self._contexts.pop(context.id).remove()
        if context.id == DEFAULT_CONTEXT:
            self._add(DEFAULT_CONTEXT, "")
        return web.Response(status=204)

    def _add(self, context_id: str, cwd: str) -> Context:
        context = Context(context_id, self._user.start_directory(cwd), self._new_kernel)
        self._contexts[context_id] = context
        return context

    def _context(self, context_id: str) -> Context:
        if context_id not in self._contexts:
            raise Failure("not_found", f"context {context_id!r} not found")
        return self._contexts[context_id]


async def _read_request(request: web.Request) -> Fields:
    require_jupyter()
    message = Fields.parse(await read_body(request))
    if (language := message.text("language") or LANGUAGE).lower() != LANGUAGE:
        raise invalid(f"language {language!r} is not supported; only {LANGUAGE} is")
    return message

"""/execute and /contexts. The traffic token opens /contexts, so nothing there may run or write anything."""

import asyncio
import uuid

from aiohttp import web

from sandfleet.agent.auth import Authenticator
from sandfleet.agent.files.changes import make_folders
from sandfleet.agent.http.bodies import StreamedResponse, json_response, read_body
from sandfleet.agent.http.errors import Failure, invalid
from sandfleet.agent.http.json_fields import Fields
from sandfleet.agent.interpreter.context import Context
from sandfleet.agent.interpreter.kernel import Kernel
from sandfleet.agent.interpreter.kernels.bridge import Cell
from sandfleet.agent.interpreter.languages import (
    PYTHON,
    Language,
    built_in_languages,
    find_language,
    normal_name,
)
from sandfleet.agent.system.children import Children
from sandfleet.agent.system.users import Users

MAX_CONTEXTS = 32  # Besides the default ones.


class InterpreterHandlers:
    def __init__(
        self, auth: Authenticator, users: Users, children: Children, tasks: asyncio.TaskGroup
    ) -> None:
        self._auth = auth
        self._users = users
        self._children = children
        self._tasks = tasks
        self._defaults: dict[str, Context] = {}  # By language.
        self._created: dict[str, Context] = {}  # By id.

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/execute", self._execute),
            web.post("/contexts", self._create),
            web.get("/contexts", self._list),
            web.post("/contexts/{id}/restart", self._restart),
            web.delete("/contexts/{id}", self._remove),
        ]

    def renew_default(self) -> None:
        """After the default user, folder or variables have changed."""
        if context := self._defaults.pop(PYTHON.name, None):
            context.remove()
        self._default_for(PYTHON)

    async def warm_up(self) -> None:
        await self._default_for(PYTHON).ready_kernel()

    async def _execute(self, request: web.Request) -> web.StreamResponse:
        message = Fields.parse(await read_body(request))
        cell = Cell(message.text("code"), self._auth.variables, message.variables("env_vars"))
        context = await self._context_for(message.text("context_id"), message.text("language"))
        async with StreamedResponse(request, "application/x-ndjson") as download:
            await context.run(cell, download.write, self._tasks)
        return download.response

    async def _create(self, request: web.Request) -> web.Response:
        message = Fields.parse(await read_body(request))
        language = await self._language(message.text("language"))
        if len(self._created) >= MAX_CONTEXTS:
            raise Failure("resource_exhausted", f"{MAX_CONTEXTS} contexts exist, which is the limit")
        context = self._new_context(str(uuid.uuid4()), language, message.text("cwd"))
        self._created[context.id] = context
        return json_response(context.description())

    async def _list(self, _: web.Request) -> web.Response:
        return json_response([context.description() for context in self._contexts()])

    async def _restart(self, request: web.Request) -> web.Response:
        self._context(request.match_info["id"]).stop_kernel()
        return web.Response(status=204)

    async def _remove(self, request: web.Request) -> web.Response:
        context = self._context(request.match_info["id"])
        if not self._created.pop(context.id, None):
            del self._defaults[context.language]
        context.remove()
        return web.Response(status=204)

    async def _context_for(self, context_id: str, language: str) -> Context:
        if not context_id:
            return self._defaults.get(normal_name(language)) or self._default_for(
                await self._language(language)
            )
        context = self._context(context_id)
        if language and normal_name(language) != context.language:
            raise invalid(
                f"Only one of context_id or language can be given: the context runs {context.language}"
            )
        return context

    async def _language(self, name: str) -> Language:
        return await asyncio.to_thread(find_language, name, self._environment())

    def _environment(self) -> dict[str, str]:
        return self._users.default.environment() | self._auth.variables

    def _default_for(self, language: Language) -> Context:
        if language.name not in self._defaults:
            context_id = (
                "default" if language == PYTHON else f"default-{language.kernelspec or language.name}"
            )
            self._defaults[language.name] = self._new_context(context_id, language, "")
        return self._defaults[language.name]

    def _new_context(self, context_id: str, language: Language, cwd: str) -> Context:
        directory = self._users.default.resolve(cwd) if cwd else self._users.default.start_directory("")
        if directory.exists() and not directory.is_dir():
            raise invalid(f"cwd {directory} is not a directory")

        def new_kernel() -> Kernel:
            try:
                make_folders(directory, self._users.default)
            except OSError as error:
                raise invalid(f"the context's cwd {directory} cannot be made: {error.strerror}") from None
            return Kernel(self._children, self._users.default, language, directory, self._auth.variables)

        return Context(context_id, language.name, directory, new_kernel)

    def _contexts(self) -> list[Context]:
        for language in built_in_languages(self._environment()):
            self._default_for(language)
        return [*self._defaults.values(), *self._created.values()]

    def _context(self, context_id: str) -> Context:
        for context in self._contexts():
            if context.id == context_id:
                return context
        raise Failure("not_found", f"context {context_id!r} not found")

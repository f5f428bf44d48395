"""The routes of `sandfleet.envd.building`."""

import asyncio
import os
import signal
import stat
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL

import orjson
from aiohttp import web

from sandfleet.agent.http.bodies import STALL_SECONDS, Body, json_response, read_body
from sandfleet.agent.http.errors import Failure, invalid, valid_text
from sandfleet.agent.http.json_fields import Fields
from sandfleet.agent.system import own_python
from sandfleet.agent.system.accounts import BASH, add_account, find_account, find_group
from sandfleet.agent.system.children import Children
from sandfleet.agent.system.users import SDK_USER, User, Users
from sandfleet.envd import building, pod

UNPACKER = "sandfleet.agent.building.unpacking"
OPEN_FOLDERS = ("/code", "/usr/local")
LOCAL_VARIABLES = (pod.LISTENER_VARIABLE, pod.AS_ROOT_VARIABLE, pod.HOME_VARIABLE)


class BuildHandlers:
    """`refusal` says why the sandbox can have no snapshots. Its files may then be a developer's own."""

    def __init__(self, users: Users, children: Children, refusal: str) -> None:
        self._users = users
        self._children = children
        self._refusal = refusal
        self._is_local = any(name in os.environ for name in LOCAL_VARIABLES)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post(building.ACCOUNT_PATH, self._account),
            web.post(building.BASE_PATH, self._base),
            web.post(building.COPY_PATH, self._copy),
        ]

    async def _account(self, request: web.Request) -> web.Response:
        message = Fields.parse(await read_body(request))
        name, _, group = message.text("name").partition(":")
        if is_new := bool(name) and message.flag("add") and not find_account(name):
            self._check_can_build()
            add_account(name, group)
        user = self._user(name, group) if name else self._users.default
        account = building.Account(
            name=user.name,
            home=valid_text(str(user.home)),
            environment={valid_text(key): valid_text(value) for key, value in user.environment().items()},
            isNew=is_new,
            hasBash=BASH.exists(),
            isLocal=self._is_local,
        )
        return json_response(account)

    def _user(self, name: str, group: str) -> User:
        account = find_account(name)
        if self._is_local and os.geteuid() != 0 and (account.pw_uid != 0 if account else name.isdecimal()):
            return self._users.named(SDK_USER)
        if account and group and find_group(group) != account.pw_gid:
            raise invalid(f"commands of {name!r} run with its own group, which is not {group!r}")
        return self._users.named(account.pw_name if account else name)

    async def _base(self, _: web.Request) -> web.Response:
        self._check_can_build()
        await asyncio.to_thread(_open_folders)
        return web.Response(status=204)

    async def _copy(self, request: web.Request) -> web.Response:
        self._check_can_build()
        copy = {name: request.query.get(name, "") for name in building.Copy.__annotations__}
        if not copy["destination"].startswith("/") or "\0" in copy["destination"]:
            raise invalid("destination must be an absolute path")
        command = own_python.command_for(UNPACKER, orjson.dumps(copy).decode())
        child, archive, answers = self._children.start_piped(command, stderr=DEVNULL)
        body, stall_seconds = Body(request), request.app[STALL_SECONDS]
        try:
            with archive, answers:
                while chunk := await asyncio.wait_for(body.read(), stall_seconds):
                    # The rest is read all the same, since its sender hears no answer before it has sent all.
                    with suppress(BrokenPipeError):
                        await archive.write(chunk)
                archive.close()
                why = (await answers.read()).decode(errors="replace").strip()
            if code := await child.wait():
                raise invalid(why or f"the unpacking ended with {code}, perhaps for lack of memory")
        finally:
            if not child.exited.is_set():
                child.signal_group(signal.SIGKILL)
        return web.Response(status=204)

    def _check_can_build(self) -> None:
        if self._refusal:
            raise Failure("failed_precondition", f"a build's steps need snapshots: {self._refusal}")


def _open_folders() -> None:
    """Only folders: a file whose mode changed would be in every snapshot."""
    for top in OPEN_FOLDERS:
        with suppress(FileExistsError):
            Path(top).mkdir(parents=True)
        if os.geteuid() == 0:
            for folder, _, _ in os.walk(top):
                Path(folder).chmod(stat.S_IMODE(Path(folder).stat().st_mode) | 0o777)

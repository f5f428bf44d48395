"""Serves /prepare, which `sandfleet.envd.preparation` describes."""

import asyncio
import logging
import os
import shutil
from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from sandfleet.agent.auth import Authenticator
from sandfleet.agent.files.changes import make_folders
from sandfleet.agent.http.bodies import json_response
from sandfleet.agent.http.errors import Failure, as_failure
from sandfleet.agent.logs import log_event
from sandfleet.agent.preparation.commands import Commands
from sandfleet.agent.preparation.notes import Notes, Step
from sandfleet.agent.settings import Settings
from sandfleet.agent.snapshots.job import Job
from sandfleet.agent.system.children import Children
from sandfleet.agent.system.root import provide_sdk_user, set_up_user
from sandfleet.agent.system.sudo import provide_sudo
from sandfleet.agent.system.users import SDK_USER, Users
from sandfleet.envd.preparation import (
    ANSWER_SECONDS,
    PREPARE_PATH,
    READY_SECONDS,
    Prepared,
    Stage,
    changes_files,
)


class Preparer:
    """Prepares the sandbox once for each start of its container."""

    def __init__(
        self,
        settings: Settings,
        auth: Authenticator,
        users: Users,
        job: Job,
        children: Children,
        tasks: asyncio.TaskGroup,
        on_defaults: Callable[[], Awaitable[None]],
    ) -> None:
        assert settings.preparation is not None
        self._settings = settings
        self._wanted = settings.preparation
        self._auth = auth
        self._users = users
        self._children = children
        self._tasks = tasks
        self._on_defaults = on_defaults
        self._notes = Notes(job)
        self._work: asyncio.Task[str | None] | None = None
        self._is_half_restored = False
        self._auth.template_variables = self._wanted.get("env", {})
        self._show_stage()

    def routes(self) -> list[web.RouteDef]:
        return [web.post(PREPARE_PATH, self._prepare)]

    async def recover(self) -> None:
        """After a restart of the agent alone, the sandbox is still prepared."""
        if Step.PREPARED in self._notes:
            with suppress(Failure, OSError):  # Its owner may have removed the user since.
                self._set_defaults()
                await self._on_defaults()

    def before_restore(self) -> None:
        is_under_way = self._work is not None and not self._work.done()
        if is_under_way or (
            changes_files(self._wanted) and self._auth.stage in (Stage.BEGUN, Stage.PREPARED)
        ):
            code = "failed_precondition" if changes_files(self._wanted) else "unavailable"
            raise Failure(code, "its preparation has begun, so its files are no longer the image's")
        self._notes.clear()
        self._work, self._is_half_restored = None, True
        self._show_stage()

    def after_restore(self) -> None:
        self._notes.add(Step.RESTORED)
        self._is_half_restored = False
        self._show_stage()

    async def _prepare(self, request: web.Request) -> web.Response:
        is_lenient = (await self._auth.signed_message(request)).flag("lenient")
        if self._auth.stage is Stage.LACKS_FILES:
            raise Failure("unavailable", "the sandbox waits for its files")
        if not self._work and Step.PREPARED not in self._notes:
            self._work = self._tasks.create_task(self._run())
            self._show_stage()
        problem = None
        if work := self._work:
            await asyncio.wait([work], timeout=ANSWER_SECONDS)
            if not work.done() or work is not self._work:
                raise Failure("unavailable", "its ready command has yet to pass")
            problem = work.result()
        if Step.PREPARED not in self._notes and (is_lenient or not problem):
            self._notes.add(Step.PREPARED)
            self._show_stage()
        return json_response(Prepared(usable=Step.PREPARED in self._notes, problem=problem))

    async def _run(self) -> str | None:
        """Returns the cause of a failure."""
        wanted = self._wanted
        try:
            provide_sdk_user()
            self._set_defaults()
            self._provide_sudo()
            if workdir := self._users.default.workdir:
                make_folders(workdir, self._users.default)
            commands = Commands(self._users.default, self._children, self._tasks)
            if (line := wanted.get("startCommand")) and Step.STARTED not in self._notes:
                self._notes.add(Step.STARTED)
                commands.start(line)
            await self._on_defaults()
            await commands.wait_until_ready(
                wanted.get("readyCommand", ""), wanted.get("readyTimeoutSeconds", READY_SECONDS)
            )
        except (Failure, OSError) as error:
            problem = as_failure(error).message
            log_event("The preparation failed", logging.WARNING, reason=problem)
            return problem
        log_event("Prepared")
        return None

    def _set_defaults(self) -> None:
        settings, wanted = self._settings, self._wanted
        workdir, variables = wanted.get("workdir", ""), wanted.get("env", {})
        try:
            self._users.set_defaults(wanted.get("user") or settings.user, workdir, variables)
        except Failure:  # A sandbox whose owner has removed the account runs on, and keeps the rest.
            self._users.set_defaults(None, workdir, variables)
            raise
        set_up_user(
            self._users.default, settings.sudoers_file, settings.confined_by, self._users.named(SDK_USER)
        )

    def _provide_sudo(self) -> None:
        if (
            os.geteuid() == 0
            and self._settings.confined_by
            and not shutil.which("sudo", path="/usr/bin:/bin")
        ):
            with suppress(OSError):  # The root file system may be read-only.
                provide_sudo({self._users.default.uid, self._users.named(SDK_USER).uid})

    def _show_stage(self) -> None:
        if self._is_half_restored or ("snapshot" in self._wanted and Step.RESTORED not in self._notes):
            self._auth.stage = Stage.LACKS_FILES
        elif Step.PREPARED in self._notes:
            self._auth.stage = Stage.PREPARED
        else:
            self._auth.stage = Stage.BEGUN if self._work or Step.STARTED in self._notes else Stage.WAITING

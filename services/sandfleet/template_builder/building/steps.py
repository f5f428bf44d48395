"""What each type of step does in a build's sandbox."""

import asyncio
import contextlib
import posixpath
import shlex

from sandfleet.bus import Bus
from sandfleet.envd.building import Account, Copy
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import quoted
from sandfleet.messages.templates import step_problem
from sandfleet.resources.sandboxes.templates import MAX_PREPARATION_BYTES
from sandfleet.resources.schemas.template_models import Environment, Step
from sandfleet.runtime.sandboxes.uploads import read_upload
from sandfleet.template_builder.building.logs import BuildLog, CommandOutput
from sandfleet.template_builder.building.sandboxes import BuildSandbox
from sandfleet.template_builder.building.variables import expand, too_large

MAX_SHOWN_CHARS = 200
# A command that writes faster waits, so that no build takes the whole builder.
BYTES_PER_SECOND = 4 << 20
LINES_PER_SECOND = 100_000
LOGIN_BASH = ("/bin/bash", "-l", "-c")
# Not a login shell, since only in bash can the agent undo what a profile does to PATH.
PLAIN_SHELL = ("/bin/sh", "-c")


def describe(step: Step) -> str:
    """For the log, which leaves out the values of variables."""
    if step.type == "ENV":
        words = " ".join(step.args[::2])
    else:
        words = shlex.join(step.args[:2]) if step.type == "COPY" else " ".join(step.args[:1])
    words = " ".join(words.split())
    return f"{step.type} {words if len(words) <= MAX_SHOWN_CHARS else f'{words[:MAX_SHOWN_CHARS]}...'}"


class Steps:
    """`environment` follows the steps. `has_changed_files` is set by each that may have."""

    def __init__(self, box: BuildSandbox, environment: Environment, bus: Bus, log: BuildLog) -> None:
        self.environment = environment
        self.has_changed_files = False
        self._box = box
        self._bus = bus
        self._log = log
        self._is_bare_image = not (environment.snapshot or environment.provided)

    async def apply(self, step: Step) -> None:
        if problem := step_problem(step.type, step.args, step.files_hash):
            raise SandfleetError(Code.INVALID, problem)
        if step.type in ("RUN", "COPY"):
            await self.open_folders()
        match step.type:
            case "RUN":
                await self._run(*step.args)
            case "COPY":
                await self._copy(step.files_hash or "", *step.args)
            case "ENV":
                await self._set_variables(dict(zip(step.args[::2], step.args[1::2], strict=True)))
            case "WORKDIR":
                await self._set_workdir(step.args[0])
            case "USER":
                await self._set_user(step.args[0])

    async def open_folders(self) -> None:
        """Once on a bare image. Also before any save, since a build from a layer leaves it out."""
        if self._is_bare_image:
            await self._box.open_folders()
            self._is_bare_image = False

    async def check_defaults(self) -> None:
        """A later step may have removed the user or the folder, and no sandbox could then run a command."""
        await self._box.account(self.environment.user)
        if (workdir := self.environment.workdir) and not await self._box.sandbox.files.exists(workdir):
            raise SandfleetError(Code.INVALID, f"the working folder {workdir} does not exist")

    async def _run(self, command: str, user: str = "") -> None:
        account, output = await self._box.account(user or self.environment.user), CommandOutput(self._log)
        self.has_changed_files = True
        process = await self._box.sandbox.start(
            [*(LOGIN_BASH if account["hasBash"] else PLAIN_SHELL), command],
            user=account["name"],
            cwd=self.environment.workdir,
            env=self.environment.env,
        )
        try:
            async with contextlib.aclosing(process.output()) as pieces:
                async for stream, data in pieces:
                    output.write(stream, data)
                    await asyncio.sleep(len(data) / BYTES_PER_SECOND + data.count(b"\n") / LINES_PER_SECOND)
        finally:
            last_lines = output.close()
        if code := process.exit_code:
            how = f"exit status {code}" if code > 0 else "a signal"
            hint = ", perhaps for lack of memory" if code in (-1, 137) else ""
            ending = f". Its last output:\n{last_lines}" if last_lines else ""
            raise SandfleetError(Code.SETUP_FAILED, f"it ended with {how}{hint}{ending}")

    async def _copy(self, files_hash: str, source: str, to: str, owner: str = "", mode: str = "") -> None:
        account = await self._box.account(self.environment.user)
        to = expand(to, self._variables(account))
        destination = self._resolved(to, account) + ("/" if to.endswith(("/", "/.")) else "")
        owner = expand(owner, self._variables(account)) or account["name"]
        copy = Copy(source=source, destination=destination, owner=owner, mode=mode)
        self.has_changed_files = True
        async with contextlib.aclosing(read_upload(self._bus, self._box.sandbox.owner, files_hash)) as parts:
            await self._box.copy(copy, parts)

    async def _set_variables(self, values: dict[str, str]) -> None:
        """Each value sees the variables as they were before the step."""
        before = self._variables(await self._box.account(self.environment.user))
        env, size = dict(self.environment.env or {}), 0
        for name, value in values.items():
            if not name or "=" in name:
                shown = quoted(name.partition("=")[0])
                raise SandfleetError(Code.INVALID, f"the name {shown} must not be empty, nor hold =")
            env[name] = expand(value, before)
            if (size := size + len(env[name])) > MAX_PREPARATION_BYTES:
                raise too_large()
        self._set(env=env)

    async def _set_workdir(self, path: str) -> None:
        account = await self._box.account(self.environment.user)
        workdir = self._resolved(expand(path, self._variables(account)), account)
        if await self._box.sandbox.files.as_user(account["name"]).make_directory(workdir):
            self.has_changed_files = True
        self._set(workdir=workdir)

    async def _set_user(self, name: str) -> None:
        name = expand(name, self._variables(await self._box.account(self.environment.user)))
        account = await self._box.account(name, add=True)
        self.has_changed_files |= account["isNew"]
        if account["isLocal"] and name.partition(":")[0] not in (account["name"], "0"):
            self._log.add(f"The local stack has only root and {account['name']}, which stands in", "warn")
        self._set(user=account["name"])

    def _variables(self, account: Account) -> dict[str, str]:
        return account["environment"] | (self.environment.env or {})

    def _resolved(self, path: str, account: Account) -> str:
        start = self.environment.workdir or account["home"]
        return "/" + posixpath.normpath(posixpath.join(start, path)).lstrip("/")

    def _set(self, **fields: object) -> None:
        self.environment = self.environment.model_copy(update=fields)
        if len(self.environment.encode()) > MAX_PREPARATION_BYTES:
            raise too_large()

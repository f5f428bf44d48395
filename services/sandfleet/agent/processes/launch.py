"""Starts a command on pipes or on a terminal."""

import fcntl
import os
import shlex
import termios
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from sandfleet.agent.http.errors import invalid
from sandfleet.agent.http.json_fields import Fields
from sandfleet.agent.system.children import Child, Children
from sandfleet.agent.system.descriptors import Descriptor
from sandfleet.agent.system.users import User

AFTER_PROFILE = str(Path(__file__).with_name("after_profile.sh"))
MAX_TERMINAL_CELLS = 65535


@dataclass(frozen=True)
class Launched:
    """A command that has started, with our ends of its input and output."""

    child: Child
    input: Descriptor | None
    outputs: dict[str, Descriptor]  # By their names on the wire: stdout and stderr, or pty.


def terminal_size(message: Fields) -> tuple[int, int]:
    size = message.part("pty").part("size")
    return size.number("rows", MAX_TERMINAL_CELLS) or 24, size.number("cols", MAX_TERMINAL_CELLS) or 80


def launch(children: Children, message: Fields, user: User, variables: Mapping[str, str]) -> Launched:
    """Starts the command that a `Start` request describes."""
    config = message.part("process")
    command = [config.text("cmd", required=True), *config.texts("args")]
    env = _with_shell_hook(command, {**user.environment(), **variables, **config.variables("envs")})
    directory = user.start_directory(config.text("cwd"))
    with ExitStack() as on_failure, ExitStack() as theirs:
        if message.has("pty"):
            process_input, outputs, options = _terminal(terminal_size(message), user, on_failure, theirs)
        else:
            has_stdin = message.flag("stdin", default=True)
            process_input, outputs, options = _pipes(has_stdin, user, on_failure, theirs)
        try:
            child = children.start(command, user, env=env, cwd=directory, **options)
        except (FileNotFoundError, PermissionError) as error:
            raise invalid(f"cannot start {command[0]} in {directory}: {error.strerror}") from None
        on_failure.pop_all()
    return Launched(child, process_input, outputs)


_Wiring = tuple[Descriptor | None, dict[str, Descriptor], dict[str, Any]]


def _pipes(has_stdin: bool, user: User, ours: ExitStack, theirs: ExitStack) -> _Wiring:
    process_input = None
    outputs: dict[str, Descriptor] = {}
    options: dict[str, Any] = {"stdin": DEVNULL}
    if has_stdin:
        reading, writing = Descriptor.pipe()
        options["stdin"], process_input = theirs.enter_context(reading), ours.enter_context(writing)
        user.take_ownership(reading.fileno())
    for name in ("stdout", "stderr"):
        reading, writing = Descriptor.pipe()
        outputs[name], options[name] = ours.enter_context(reading), theirs.enter_context(writing)
        user.take_ownership(writing.fileno())  # Or the user could not open /dev/stdout.
    return process_input, outputs, options


def _terminal(size: tuple[int, int], user: User, ours: ExitStack, theirs: ExitStack) -> _Wiring:
    controller, terminal = os.openpty()
    output = ours.enter_context(Descriptor(controller))
    theirs.callback(os.close, terminal)
    process_input = ours.enter_context(Descriptor(os.dup(controller)))
    termios.tcsetwinsize(controller, size)
    user.take_ownership(terminal)
    options = {"stdin": terminal, "stdout": terminal, "stderr": terminal, "preexec_fn": _control_terminal}
    return process_input, {"pty": output}, options


def _control_terminal() -> None:
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def _with_shell_hook(command: list[str], env: dict[str, str]) -> dict[str, str]:
    """The SDKs run everything in a login shell."""
    if Path(command[0]).name != "bash" or "-l" not in command[1:3]:
        return env
    if "-i" in command[1:3]:
        hook = {"PROMPT_COMMAND": f". {shlex.quote(AFTER_PROFILE)}"}
    else:
        hook = {"BASH_ENV": AFTER_PROFILE}
    return env if hook.keys() & env.keys() else {**env, **hook, "SANDFLEET_PATH": env["PATH"]}

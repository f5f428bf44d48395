"""Runs cells in one Bash, as files that it sources.

The shell is interactive, since only such a one outlives an interrupt. Its prompts and notices go nowhere.
"""

import os
import re
import subprocess

from . import lines
from .bridge import Cell, Output, Start, interrupt_group, serve
from .pipes import KernelPipes, Pipe, private

# `exit` and `set -e` would end the shell and lose its state. An interrupt ends only the cell.
SETUP = r"""
set +o history +o histexpand -o errtrace
unset HISTFILE MAILCHECK PROMPT_COMMAND
__end_cell() { set +e; __cell_status=$1; builtin kill -INT $$; }
exit() {
    local status=$?
    if [[ $BASHPID == "$$" ]]; then __end_cell "${1-$status}"; else builtin exit "${1-$status}"; fi
} 2>/dev/null
trap '{ __failed=$?; if [[ $- == *e* && $BASHPID == "$$" ]]; then __end_cell $__failed; fi; } 2>/dev/null' ERR
"""
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class BashBridge:
    def __init__(self, start: Start) -> None:
        self._pipes, self._commands = KernelPipes(), Pipe()
        self._cell = private(os.memfd_create("cell"))
        self._count = 0
        self._shell = subprocess.Popen(
            [*start.argv, "--norc", "--noprofile", "--noediting", "+m", "-i"],
            stdin=self._commands.reading,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=os.environ | start.variables,
            pass_fds=self._descriptors(),
        )
        os.close(self._commands.reading)
        self._status_of(SETUP, None)

    def discard_until_input(self) -> None:
        self._pipes.discard_until_input(self._shell)

    def interrupt(self) -> None:
        interrupt_group()

    def run(self, cell: Cell) -> None:
        output = Output()
        if names := [name for name in cell.cell_variables if not _NAME.fullmatch(name)]:
            output.write(lines.error_line("ValueError", f"Bash cannot have a variable named {names[0]!r}"))
            return
        self._count += 1
        output.write(lines.line_for("execute_input", {"execution_count": self._count}))
        os.ftruncate(self._cell, 0)
        os.pwrite(self._cell, cell.code.encode(), 0)
        variables = "".join(f"{name}={_quoted(value)} " for name, value in cell.cell_variables.items())
        streams = f"</dev/null >&{self._pipes.stdout.writing} 2>&{self._pipes.stderr.writing}"
        status = self._status_of(f"{variables}source /dev/fd/{self._cell} {streams}", output)
        if status != "0":
            output.write(lines.error_line("ExitCode", status, f"The cell ended with exit code {status}."))

    def _descriptors(self) -> list[int]:
        pipes = self._pipes
        return [self._cell, pipes.stdout.writing, pipes.stderr.writing, pipes.reports.writing]

    def _status_of(self, command: str, output: Output | None) -> str:
        """The report has a line of its own, since an interrupt discards the rest of the command's."""
        report = f'builtin echo "${{__cell_status-$?}}" >&{self._pipes.reports.writing}'
        reset = "unset __cell_status; set +eu +o pipefail"  # A script's header is not meant for later cells.
        self._commands.send(f"{command}\n{report}; {reset}\n".encode())
        return next(self._pipes.read_reports(self._shell, output)).decode(errors="replace")


def _quoted(text: str) -> str:
    """Every byte is escaped, so that no part of it is a command even if an interrupt cuts the line."""
    return "$'" + "".join(f"\\x{byte:02x}" for byte in text.encode()) + "'"


def main() -> None:
    serve(BashBridge)

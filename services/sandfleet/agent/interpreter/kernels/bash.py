"""Runs cells in Bash, as files that it sources.

`exit`, `set -e` and an interrupt end the shell, as they would a script's. It saves its state first, and the
next shell starts from that.
"""

import ctypes
import os
import re
import shlex
import subprocess

from . import lines
from .bridge import Cell, Output, Start, serve
from .interrupts import CellProcesses
from .launch import FOLDER
from .pipes import KernelEnded, KernelPipes, private

# An EXIT trap of the cell's own is run by leaving the shell.
_END_CELL = '{ __end_cell $?; } 2>/dev/null || exit "$__status"'
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


class BashBridge:
    def __init__(self, start: Start) -> None:
        self._start, self._pipes = start, KernelPipes()
        self._cell, self._state = _memory_file(b"cell"), _memory_file(b"state")
        self._count = 0
        self._running: CellProcesses | None = None
        self._start_shell("")

    def discard_until_input(self) -> None:
        self._pipes.discard_until_input(self._shell)

    def interrupt(self) -> None:
        if self._running:
            self._running.interrupt()

    def run(self, cell: Cell) -> None:
        output = Output()
        if names := [name for name in cell.cell_variables if not _NAME.fullmatch(name)]:
            output.write(lines.error_line("ValueError", f"Bash cannot have a variable named {names[0]!r}"))
            return
        self._count += 1
        output.write(lines.line_for("execute_input", {"execution_count": self._count}))
        os.ftruncate(self._cell, 0)
        os.pwrite(self._cell, cell.code.encode(), 0)
        if (status := self._run_cell(cell.cell_variables, output)) != "0":
            output.write(lines.error_line("ExitCode", status, f"The cell ended with exit code {status}."))

    def _run_cell(self, variables: dict[str, str], output: Output) -> str:
        """Returns its exit code."""
        earlier = "".join(f"unset {name}\n${{{name}+${{{name}@A}}}}\n" for name in variables)
        exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())
        streams = f"</dev/null >&{self._pipes.stdout.writing} 2>&{self._pipes.stderr.writing}"
        source = f"builtin source /dev/fd/{self._cell} {streams}"
        self._running = CellProcesses(self._shell.pid)
        self._send(f'eval "$__undo"; __undo="{earlier}"\n{exports}__begin_cell; {source}; {_END_CELL}')
        try:
            status = self._next_report(output)
        except KernelEnded:
            if self._shell.returncode < 0:
                raise
            status = ""  # It was replaced with `exec`, or had an EXIT trap of its own.
        self._running = None
        if not status:
            code = self._shell.wait()
            status = str(code if code >= 0 else 128 - code)
            self._start_shell(f"unset $(compgen -e); source /dev/fd/{self._state}")
        return status

    def _start_shell(self, restore: str) -> None:
        pipes = self._pipes
        self._shell = subprocess.Popen(
            self._start.argv,
            stdin=subprocess.PIPE,
            stdout=pipes.stdout.writing,
            stderr=pipes.stderr.writing,
            env=os.environ | self._start.variables,
            pass_fds=[
                self._cell,
                self._state,
                pipes.stdout.writing,
                pipes.stderr.writing,
                pipes.reports.writing,
            ],
        )
        # With that $0, a script that asks whether it is being sourced runs its main part.
        self._send(
            f"{restore}\nsource {shlex.quote(str(FOLDER / 'bash_kernel.sh'))}\n"
            f"BASH_ARGV0=/dev/fd/{self._cell} __state=/dev/fd/{self._state}\n"
            f"__reports={pipes.reports.writing}; __begin_cell; __end_cell 0"
        )
        self._next_report(None)

    def _send(self, commands: str) -> None:
        assert self._shell.stdin
        self._shell.stdin.write(f"{commands}\n".encode())
        self._shell.stdin.flush()

    def _next_report(self, output: Output | None) -> str:
        """An exit code, or nothing from a shell that is ending."""
        return next(self._pipes.read_reports(self._shell, output)).decode(errors="replace")


def _memory_file(name: bytes) -> int:
    # Pythons that were built for an old libc, as conda's are, have no os.memfd_create.
    return private(ctypes.CDLL(None).memfd_create(name, 0))


def main() -> None:
    serve(BashBridge)

"""Runs cells of JavaScript or TypeScript in one Node.js, which runs node_kernel.cjs."""

import json
import os
import subprocess

from . import lines
from .bridge import Cell, Output, Start, refuse, serve
from .interrupts import CellProcesses
from .launch import FOLDER
from .pipes import KernelPipes, Pipe

# Node would otherwise abort after an interrupt has cut a callback short.
OPTIONS = ("--no-force-async-hooks-checks",)


class NodeBridge:
    def __init__(self, start: Start) -> None:
        self._pipes, self._cells, self._interrupts = KernelPipes(), Pipe(), Pipe()
        self._count = 0
        descriptors = (self._cells.reading, self._interrupts.reading, self._pipes.reports.writing)
        self._node = subprocess.Popen(
            [*start.argv, *OPTIONS, str(FOLDER / "node_kernel.cjs"), start.language, *map(str, descriptors)],
            stdin=subprocess.DEVNULL,
            stdout=self._pipes.stdout.writing,
            stderr=self._pipes.stderr.writing,
            env=os.environ | start.variables,
            pass_fds=descriptors,
        )
        os.close(self._cells.reading)
        self._running = CellProcesses(self._node.pid)
        if reason := json.loads(next(self._pipes.read_reports(self._node, None))).get("refusal"):
            refuse(reason)

    def discard_until_input(self) -> None:
        self._pipes.discard_until_input(self._node)

    def interrupt(self) -> None:
        self._running.interrupt()
        self._interrupts.send(b"%d\n" % self._count)

    def run(self, cell: Cell) -> None:
        output = Output()
        self._count += 1
        output.write(lines.line_for("execute_input", {"execution_count": self._count}))
        request = {"count": self._count, "code": cell.code, "variables": cell.cell_variables}
        self._running = CellProcesses(self._node.pid)
        self._cells.send(json.dumps(request).encode() + b"\n")
        for report in map(json.loads, self._pipes.read_reports(self._node, output)):
            if report["type"] == "idle":
                return
            output.write(lines.line_for(report["type"], report))


def main() -> None:
    serve(NodeBridge)

"""A context: cells that run one at a time and share a kernel's state."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path

from sandfleet.agent.http.errors import Failure
from sandfleet.agent.http.json_fields import Json
from sandfleet.agent.interpreter.kernel import Kernel
from sandfleet.agent.interpreter.kernels import lines
from sandfleet.agent.interpreter.kernels.bridge import Cell


class Context:
    def __init__(self, context_id: str, language: str, cwd: Path, new_kernel: Callable[[], Kernel]) -> None:
        self.id = context_id
        self.language = language
        self._cwd = cwd
        self._new_kernel = new_kernel
        self._kernel: Kernel | None = None
        self._turn = asyncio.Lock()
        self._is_removed = False

    def description(self) -> Json:
        return {"id": self.id, "language": self.language, "cwd": str(self._cwd)}

    async def ready_kernel(self) -> Kernel:
        if self._is_removed:
            raise Failure("not_found", f"context {self.id} was removed")
        if not self._kernel or self._kernel.has_ended:
            self.stop_kernel()
            self._kernel = self._new_kernel()
        kernel = self._kernel
        await kernel.wait_ready()
        return kernel

    async def run(
        self, cell: Cell, write: Callable[[bytes], Awaitable[None]], tasks: asyncio.TaskGroup
    ) -> None:
        """If this is cancelled or `write` fails, the cell is interrupted, and the next waits for that."""
        await self._turn.acquire()
        running = None
        try:
            running = await self.ready_kernel()
            await running.submit(cell)
            await _copy_output(running, write)
        finally:
            if running and running.is_busy and not running.has_ended:
                tasks.create_task(running.interrupt()).add_done_callback(lambda _: self._turn.release())
            else:
                self._turn.release()

    def stop_kernel(self) -> None:
        if self._kernel:
            self._kernel.stop()
            self._kernel = None

    def remove(self) -> None:
        self._is_removed = True
        self.stop_kernel()


async def _copy_output(kernel: Kernel, write: Callable[[bytes], Awaitable[None]]) -> None:
    is_between_lines = True
    while chunk := await kernel.read():
        await write(chunk)
        is_between_lines = chunk.endswith(b"\n")
    if kernel.is_busy:
        if not is_between_lines:
            raise ConnectionAbortedError("the kernel has ended inside a line")
        await write(
            lines.error_line("DeadKernelError", "the kernel has ended, and the context's state is lost")
        )

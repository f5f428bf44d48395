"""One Jupyter kernel, which the agent reaches through a bridge process."""

import asyncio
import signal
import sys
from contextlib import suppress

import orjson

from sandfleet.agent.http.errors import Failure
from sandfleet.agent.http.json_fields import Json
from sandfleet.agent.http.optional import require_extra
from sandfleet.agent.interpreter import lines
from sandfleet.agent.system.children import Children
from sandfleet.agent.system.users import User

START_SECONDS = 60
INTERRUPTS = 10
SECONDS_BETWEEN_INTERRUPTS = 1


def require_jupyter() -> None:
    require_extra("interpreter", "to run code", "ipykernel", "jupyter_client")


class Kernel:
    def __init__(self, children: Children, user: User) -> None:
        require_jupyter()
        self._child, self._requests, self._answers = children.start_piped(
            [sys.executable, "-P", "-m", "sandfleet.agent.interpreter.bridge"],
            user,
            env=user.environment(),
            cwd=user.start_directory(""),
        )
        self._tail = b""

    @property
    def has_ended(self) -> bool:
        return self._answers.closed or self._child.exited.is_set()

    @property
    def is_busy(self) -> bool:
        """Starting, or with a cell whose output has not all been read."""
        return self._tail != lines.END

    async def wait_ready(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._discard_output(), START_SECONDS)
        if self.is_busy:
            self.stop()
            raise Failure("internal", f"the kernel ended or took over {START_SECONDS} s to start")

    async def submit(self, code: str, settings: Json) -> None:
        self._tail = b""
        try:
            await self._requests.write(orjson.dumps({"code": code, "settings": settings}) + b"\n")
        except BrokenPipeError:
            self.stop()

    async def read(self) -> bytes:
        """More of the cell's output. Empty at its end, or if the kernel has ended."""
        if not self.is_busy:
            return b""
        if not (chunk := await self._answers.read()):
            self.stop()
        self._tail = (self._tail + chunk)[-len(lines.END) :]
        return chunk

    async def interrupt(self) -> None:
        """Several times, since a kernel ignores an interrupt that comes just before the cell begins."""
        for _ in range(INTERRUPTS):
            self._child.signal_group(signal.SIGINT)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._discard_output(), SECONDS_BETWEEN_INTERRUPTS)
                return
        self.stop()

    def stop(self) -> None:
        if not self._answers.closed:
            self._child.signal_group(signal.SIGKILL)
            self._requests.close()
            self._answers.close()

    async def _discard_output(self) -> None:
        while await self.read():
            pass

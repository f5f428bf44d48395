"""One kernel, which the agent reaches through a bridge process."""

import asyncio
import os
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import orjson

from sandfleet.agent.http.errors import MAX_MESSAGE_CHARS, Failure
from sandfleet.agent.interpreter.kernels import launch, lines
from sandfleet.agent.interpreter.kernels.bridge import INTERRUPT, Cell, Start
from sandfleet.agent.interpreter.languages import JUPYTER_BRIDGE, Language
from sandfleet.agent.system.children import Children
from sandfleet.agent.system.users import User

START_SECONDS = 60
INTERRUPTS = 10
SECONDS_BETWEEN_INTERRUPTS = 1


class Kernel:
    def __init__(
        self, children: Children, user: User, language: Language, cwd: Path, variables: dict[str, str]
    ) -> None:
        environment = user.environment()
        self._name = language.name
        self._child, self._requests, self._answers = children.start_piped(
            _bridge_command(language.bridge, environment["PATH"]), user, env=environment, cwd=cwd
        )
        self._start: Start | None = Start(
            language.syntax,
            list(language.argv),
            language.variables | variables,
            language.interrupts_by_message,
        )
        self._tail = b""
        self._clock = children.clock

    @property
    def has_ended(self) -> bool:
        return self._answers.closed or self._child.exited.is_set()

    @property
    def is_busy(self) -> bool:
        """Starting, or with a cell whose output has not all been read."""
        return self._tail != lines.END

    async def wait_ready(self) -> None:
        said = b""
        with suppress(TimeoutError):
            async with self._clock.timeout(START_SECONDS):
                if start := self._start:
                    self._start = None
                    await self._send(start)
                while chunk := await self.read():
                    said = (said + chunk)[:MAX_MESSAGE_CHARS]
        if self.is_busy:
            self.stop()
            with suppress(orjson.JSONDecodeError):
                raise Failure("unimplemented", orjson.loads(said)["value"])
            raise Failure(
                "internal", f"the kernel for {self._name} ended or took over {START_SECONDS} s to start"
            )

    async def submit(self, cell: Cell) -> None:
        self._tail = b""
        await self._send(cell)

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
            if not self.has_ended:
                os.kill(self._child.pid, INTERRUPT)
            with suppress(TimeoutError):
                async with self._clock.timeout(SECONDS_BETWEEN_INTERRUPTS):
                    await self._discard_output()
                return
        self.stop()

    def stop(self) -> None:
        if not self._answers.closed:
            self._child.signal_group(signal.SIGKILL)
            self._requests.close()
            self._answers.close()

    async def _send(self, message: Start | Cell) -> None:
        try:
            await self._requests.write(orjson.dumps(message._asdict()) + b"\n")
        except BrokenPipeError:
            pass  # Reading finds that the bridge has ended, and why.
        except asyncio.CancelledError:  # Half a line would spoil the next.
            self.stop()
            raise

    async def _discard_output(self) -> None:
        while await self.read():
            pass


def _bridge_command(bridge: str, path: str) -> list[str]:
    """Jupyter runs on the Python that `pip` installs for, and on ours only if that one cannot run it."""
    if bridge == JUPYTER_BRIDGE and (python := shutil.which("python3", path=path)):
        return launch.command(python, bridge, sys.executable)
    return launch.command(sys.executable, bridge)

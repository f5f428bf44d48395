"""The namespaces that a sandbox's containers share, and the process that holds them."""

import asyncio
import os
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

HOLDER = Path(__file__).with_name("holder.py")
ANSWER_SECONDS = 30
MAX_ANSWER_BYTES = 65536


def util_linux(program: str) -> str:
    """Its whole path. On a sandbox's PATH, a program that the sandbox has installed would come first."""
    if not (path := shutil.which(program)):
        raise OSError(f"{program}, from util-linux, is not on PATH")
    return path


def entering(pid: int, kinds: Sequence[str]) -> list[str]:
    """Runs the command that follows it in that process's user namespace, and in these others."""
    return [util_linux("nsenter"), f"--target={pid}", "--user", *kinds, "--preserve-credentials"]


class Namespaces:
    def __init__(self, holder: asyncio.subprocess.Process, channel: socket.socket, kinds: list[str]) -> None:
        self._holder = holder
        self._channel = channel
        self._turn = threading.Lock()
        self.pid = holder.pid
        self.enter = entering(self.pid, kinds)
        """Runs the command that follows it inside."""
        self.overlaid: list[Path] = []

    @property
    def have_ended(self) -> bool:
        return self._holder.returncode is not None

    async def until_ended(self) -> None:
        await self._holder.wait()

    async def new_socket(self, family: socket.AddressFamily) -> socket.socket:
        """A new stream socket of the Pod's network."""
        return await asyncio.to_thread(self._ask_for_socket, family)

    def _ask_for_socket(self, family: int) -> socket.socket:
        with self._turn:
            self._channel.send(bytes([family]))
            # `recv_fds` would leave it to be inherited by other Pods' processes.
            _, attached, _, _ = self._channel.recvmsg(1, socket.CMSG_LEN(4), socket.MSG_CMSG_CLOEXEC)
        if not attached:
            raise OSError("the process that holds the Pod's namespaces has ended")
        made = socket.socket(fileno=int.from_bytes(attached[0][2], sys.byteorder))
        made.setblocking(False)
        return made


@asynccontextmanager
async def new_namespaces(
    root: Path,
    base: Path,
    work: Path,
    overlays: Sequence[Path],
    addresses: Sequence[str],
    *,
    memory: Path | None,
    below: int | None,
) -> AsyncIterator[Namespaces]:
    """With no addresses, the network stays the machine's. Raises OSError if the kernel refuses.

    `memory` is a directory to keep in memory, and `below` a process whose user namespace is to be the parent.
    """
    kinds = ["--mount", "--net"] if addresses else ["--mount"]
    command = [util_linux("unshare"), "--map-root-user", *kinds, sys.executable, "-I", "-S", str(HOLDER)]
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            holder = await asyncio.create_subprocess_exec(
                *(entering(below, ["--net"]) if below else ()),
                *command,
                *(root, base, work, memory or ""),
                *overlays,
                *addresses,
                stdin=theirs.fileno(),
                stderr=subprocess.PIPE,
            )
        try:
            ours.setblocking(False)
            async with asyncio.timeout(ANSWER_SECONDS):
                if not (answer := await asyncio.get_running_loop().sock_recv(ours, MAX_ANSWER_BYTES)):
                    raise OSError(last_line((await holder.communicate())[1]))
            ours.settimeout(ANSWER_SECONDS)
            namespaces = Namespaces(holder, ours, kinds)
            namespaces.overlaid = [Path(name) for name in os.fsdecode(answer).split("\0")[1:]]
            yield namespaces
        finally:
            await end(holder)


async def end(process: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        process.kill()
    await process.wait()


def last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2] or "it ended without a message"

"""A stack's NATS on a disk that is small enough to fill."""

import contextlib
import errno
import shutil
import subprocess
import sys
from pathlib import Path

from sandfleet.devstack.state import State
from tests.support.nats_servers import WITH_PARENT
from tests.support.waiting import eventually

ON_TMPFS = 'mount -t tmpfs -o size=64m tmpfs "$0" && exec "$@"'


@contextlib.asynccontextmanager
async def nats_on_a_small_disk(world):
    """Yields a function that fills it. Afterwards NATS restarts with the same data on a disk with room."""
    home = world.stack.directory
    store, program = home / "nats", State.load(home).programs["nats-server"]
    await world.stop("nats")
    await eventually(lambda: not world.bus.connected)
    isolated = [shutil.which("unshare"), "--map-root-user", "--mount", "sh", "-c", ON_TMPFS, store]
    server = subprocess.Popen(
        [*isolated, sys.executable, "-c", WITH_PARENT, program, "--config", home / "config" / "nats.conf"],
        stderr=subprocess.DEVNULL,
    )
    disk = Path(f"/proc/{server.pid}/root{store}")

    def fill():
        with (disk / "filler").open("wb", buffering=0) as filler:
            try:
                for _ in range(65):
                    filler.write(bytes(1 << 20))
            except OSError as error:
                assert error.errno == errno.ENOSPC
            else:
                raise AssertionError("the disk is not the small one")

    try:
        await eventually(lambda: world.nats.is_connected and world.bus.connected)
        await world.wait_until_healthy()
        yield fill
        shutil.rmtree(store / "jetstream")
        shutil.copytree(disk / "jetstream", store / "jetstream")
    finally:
        server.kill()
        server.wait()
    await eventually(lambda: not world.nats.is_connected and not world.bus.connected)
    await world.start_nats()

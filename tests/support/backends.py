"""Where a test stack's NATS comes from: its own process, or a container."""

import os
import shutil
import socket
from contextlib import contextmanager

from sandfleet.devstack import Stack, StackOptions

BACKENDS = ("processes", "containers")


class ProcessNats:
    url = None

    def stop(self, stack):
        stack.stop("nats")

    def start(self, stack, *, empty=False):
        if empty:
            shutil.rmtree(stack.directory / "nats")
        stack.start("nats")

    def close(self):
        pass


class ContainerNats:
    """It has no users, so the services' declared subjects are not enforced."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        self.url = f"nats://127.0.0.1:{self._port}"
        self._create()

    def _create(self):
        from testcontainers.core.container import DockerContainer
        from testcontainers.core.wait_strategies import LogMessageWaitStrategy

        self._container = DockerContainer(os.environ.get("SANDFLEET_TEST_NATS_IMAGE", "nats:2.11"))
        self._container.with_command("--jetstream --store_dir /data")
        self._container.with_bind_ports(4222, ("127.0.0.1", self._port))
        self._container.waiting_for(LogMessageWaitStrategy("Server is ready")).start()

    def stop(self, stack):
        self._container.get_wrapped_container().stop()

    def start(self, stack, *, empty=False):
        if empty:
            self.close()
            self._create()
        else:
            self._container.get_wrapped_container().start()

    def close(self):
        self._container.stop()


@contextmanager
def running_stack(directory, **options):
    """Yields the stack and the handle by which its NATS is stopped and started."""
    backend = os.environ.get("SANDFLEET_TEST_BACKEND") or "processes"
    assert backend in BACKENDS, f"SANDFLEET_TEST_BACKEND must be one of {BACKENDS}"
    nats = ContainerNats() if backend == "containers" else ProcessNats()
    stack = Stack(directory)
    try:
        stack.up(StackOptions(owner_pid=os.getpid(), nats_url=nats.url, **options))
        yield stack, nats
    finally:
        stack.down()
        nats.close()

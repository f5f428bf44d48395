"""Where the tests' NATS and PostgreSQL come from: processes of their own, or containers."""

import os
import secrets
import shutil
import subprocess
from contextlib import contextmanager

from sandfleet.devstack import Stack, StackOptions
from sandfleet.devstack.addresses import take_free_slot
from sandfleet.devstack.guard import end_everything, spawn_guard
from sandfleet.devstack.parts import wait_until_ready
from sandfleet.devstack.postgres import postgres_part, postgres_url, prepare_postgres
from sandfleet.devstack.processes import Process, ProcessTable, inherited_env
from sandfleet.devstack.state import State, reset_directory
from tests.support.nats_servers import free_ports

BACKENDS = ("processes", "containers")
DATABASES = ("sqlite", "postgresql")
SQL_SECONDS = 60


def chosen(variable, choices):
    choice = os.environ.get(variable) or choices[0]
    assert choice in choices, f"{variable} must be one of {choices}"
    return choice


def uses_containers():
    return chosen("SANDFLEET_TEST_BACKEND", BACKENDS) == "containers"


def bind_to_loopback(container, port, host_port):
    """`with_bind_ports` takes no address, and would listen on every one."""
    container.ports[str(port)] = ("127.0.0.1", host_port)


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
        [self._port] = free_ports(1)
        self.url = f"nats://127.0.0.1:{self._port}"
        self._create()

    def _create(self):
        from testcontainers.core.container import DockerContainer
        from testcontainers.core.wait_strategies import LogMessageWaitStrategy

        self._container = DockerContainer(os.environ.get("SANDFLEET_TEST_NATS_IMAGE", "nats:2.15.1"))
        self._container.with_command("--jetstream --store_dir /data")
        bind_to_loopback(self._container, 4222, self._port)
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


def psql(program, url, statement):
    command = [program, "--no-psqlrc", "--no-password", "--no-align", "--tuples-only", "-c", statement, url]
    done = subprocess.run(command, env=inherited_env(), capture_output=True, text=True, timeout=SQL_SECONDS)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


class ProcessPostgres:
    """A stack's PostgreSQL and its guard, without the rest."""

    def __init__(self, directory):
        self._directory = directory

    def start(self):
        slot, holder = take_free_slot()
        owner = str(Process.find(os.getpid()))
        state = State(slot=slot, node="", clusters=[], settings={}, external_nats_url=None, owner=owner)
        state.save(self._directory)
        reset_directory(self._directory)
        spawn_guard(self._directory, state, holder)
        prepare_postgres(self._directory, state, print)
        part, processes = postgres_part(self._directory, state), ProcessTable(self._directory)
        part.spawn(processes)
        wait_until_ready([part], processes)
        self.url = postgres_url(state)

    def execute(self, statement):
        psql(self._directory / "bin" / "psql", self.url, statement)

    def close(self):
        end_everything(self._directory)


class ContainerPostgres:
    _container = None

    def start(self):
        from testcontainers.community.postgres import PostgresContainer

        image = os.environ.get("SANDFLEET_TEST_POSTGRES_IMAGE", "postgres:17")
        container = PostgresContainer(
            image, username="sandfleet", password=secrets.token_hex(16), dbname="inventory", driver=None
        )
        bind_to_loopback(container.with_command("-c fsync=off"), 5432, None)
        self._container = container.start()
        self.url = container.get_connection_url(host="127.0.0.1")

    def execute(self, statement):
        done = self._container.exec(["psql", "-U", "sandfleet", "-d", "inventory", "-c", statement])
        assert done.exit_code == 0, done.output

    def close(self):
        if self._container:
            self._container.stop()


@contextmanager
def running_postgres(directory):
    server = ContainerPostgres() if uses_containers() else ProcessPostgres(directory)
    try:
        server.start()
        yield server
    finally:
        server.close()


@contextmanager
def empty_database(server):
    """Yields its URL."""
    name = f"test_{secrets.token_hex(6)}"
    server.execute(f"CREATE DATABASE {name}")
    try:
        yield f"{server.url.rpartition('/')[0]}/{name}"
    finally:
        server.execute(f"DROP DATABASE {name} WITH (FORCE)")


@contextmanager
def running_stack(directory, **options):
    """Yields the stack and the handle by which its NATS is stopped and started."""
    nats = ContainerNats() if uses_containers() else ProcessNats()
    stack = Stack(directory)
    try:
        stack.up(StackOptions(owner_pid=os.getpid(), nats_url=nats.url, **options))
        yield stack, nats
    finally:
        stack.down()
        nats.close()

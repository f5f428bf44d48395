"""PostgreSQL as a part of the local stack."""

import os
import signal
import subprocess

import pytest

from sandfleet.devstack import Stack, StackOptions
from sandfleet.devstack.processes import Process
from tests.support.backends import psql

pytestmark = pytest.mark.system


@pytest.fixture
def stack(tmp_path):
    stack = Stack(tmp_path / "it's private")
    stack.up(StackOptions(node="simulated", services=[], postgres=True, owner_pid=os.getpid()))
    yield stack
    stack.down()


def test_postgres_is_private_survives_a_stop_and_a_crash_and_comes_back_with_the_stack(stack):
    program, url = stack.directory / "bin" / "psql", stack.database_url
    assert url.startswith("postgresql://sandfleet:")
    settings = "SELECT current_setting('listen_addresses'), current_setting('fsync')"
    assert psql(program, url, settings) == "127.0.0.1|off"
    with pytest.raises(AssertionError, match="password authentication failed"):
        psql(program, url.replace("@", "wrong@"), "SELECT 1")
    psql(program, url, "CREATE TABLE kept AS SELECT 42")

    pipe = subprocess.PIPE
    with subprocess.Popen([program, "-XAt", url], stdin=pipe, stdout=pipe, bufsize=0) as idle_client:
        idle_client.stdin.write(b"SELECT 1;\n")
        assert idle_client.stdout.readline() == b"1\n"
        stack.stop("postgres")
    assert "database system is shut down" in stack.log_path("postgres").read_text()
    stack.start("postgres")
    os.kill(stack.pid("postgres"), signal.SIGKILL)
    stack.start("postgres")
    assert psql(program, stack.database_url, "TABLE kept") == "42"

    server, files = Process.find(stack.pid("postgres")), (stack.directory / "postgres").resolve()
    stack.down()
    assert not server.alive
    assert files.is_relative_to(stack.directory) or not files.exists()

    stack.up(StackOptions(services=[], owner_pid=os.getpid()))
    assert psql(program, url, "TABLE kept") == "42"

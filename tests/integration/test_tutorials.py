"""The tutorials' commands and code, taken from the pages, on the one stack that the first tutorial starts."""

import subprocess

import pytest

from sandfleet.devstack import Stack
from sandfleet.devstack.processes import inherited_env
from tests.support.agent_pools import misleading_variables
from tests.support.manual import DOCS, Reader

pytestmark = [pytest.mark.system, pytest.mark.timeout(480)]

FIRST = "first-sandbox.md"
# A stack keeps a member once it has one, and then starts more slowly.
LAST = "two-clusters.md"
LATER = sorted({page.name for page in (DOCS / "tutorials").glob("*.md")} - {FIRST, LAST})


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    """A reader who has followed the first tutorial, as each of the others asks."""
    env = {name: value for name, value in inherited_env().items() if name not in misleading_variables()}
    reader = Reader(tmp_path_factory.mktemp("reader"), env)
    stack = Stack(reader.directory / ".sandfleet")
    # If this process is killed, the pipe closes and the directory goes, which ends the stack.
    remove = ["sh", "-c", 'read done || rm -rf "$0"', stack.directory]
    with subprocess.Popen(remove, stdin=subprocess.PIPE, start_new_session=True) as remover:
        try:
            reader.follow(DOCS / "tutorials" / FIRST)
            for name in ("E2B_API_URL", "E2B_SANDBOX_URL", "KUBECONFIG", "NATS_URL"):
                assert reader.run(f"printenv {name}").strip() == stack.env[name]
            yield reader
        finally:
            stack.down()
            remover.communicate(b"done\n")


def test_the_first_tutorial_leaves_no_sandbox_behind(reader):
    assert "base" not in reader.run("sandfleet list")


@pytest.mark.parametrize("page", [*LATER, LAST])
def test_a_tutorial_does_what_it_shows(reader, page):
    reader.follow(DOCS / "tutorials" / page)
    for log in (reader.directory / ".sandfleet/logs").glob("*.log"):
        assert "Traceback (most recent call last)" not in log.read_text(errors="replace"), log

"""A git repository and a package index on one HTTP server, for deploy/examples/coding_session.py."""

import os
import re
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from tests.support.packages import write_wheel

SCRIPT = Path(__file__).parents[2] / "deploy" / "examples" / "coding_session.py"
PACKAGE = "sample_words"
PROJECT = {
    "README.md": "# A sample project\n",
    "requirements.txt": f"{PACKAGE}==1.0\n",
    "headline.py": f"""\
from {PACKAGE} import words


def headline(text):
    return words(text)[0].title()
""",
    "test_headline.py": """\
import sys
import unittest

from headline import headline


class Headline(unittest.TestCase):
    def test_lasts_until_its_input_is_closed(self):
        self.assertEqual(sys.stdin.read(), "")

    def test_takes_the_first_word(self):
        self.assertEqual(headline("warm sandboxes"), "Warm")
""",
}
EXPECTED = (
    r"Cloned: Start the project",
    r"Installed: Successfully installed sample.words-1\.0",
    r"Restarted: the tests are still running",
    r"Tested: Ran 2 tests in \S+ +OK",
    r"Previewed: # A sample project",
    r"Charted: Lines of code, \{'headline.py': 5, 'test_headline.py': 12\}",
)


@dataclass(frozen=True)
class SampleProject:
    """Its URLs name the server as a sandbox sees it."""

    port: int
    repository_url: str
    index_url: str

    def session_command(self, restart_gateway, *options):
        arguments = [self.repository_url, "--index-url", self.index_url, "--restart-gateway", restart_gateway]
        return [sys.executable, str(SCRIPT), *arguments, *options]


def assert_whole_session(output):
    """The command that restarts the gateway may print lines of its own."""
    for line in EXPECTED:
        assert re.search(f"^{line}$", output, re.MULTILINE), f"no line matches {line!r} in:\n{output}"


class _QuietHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serving_sample_project(address, port=0, *, seen_as=None):
    """`seen_as` is the host by which a sandbox reaches `address`, if that differs."""
    with tempfile.TemporaryDirectory() as directory:
        _write_repository(Path(directory))
        _write_index(Path(directory))
        with ThreadingHTTPServer((address, port), partial(_QuietHandler, directory=directory)) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            base = f"http://{seen_as or address}:{server.server_port}"
            try:
                yield SampleProject(server.server_port, f"{base}/project/.git", f"{base}/simple/")
            finally:
                server.shutdown()


def _write_repository(root):
    """Git can clone from a server of plain files, once `update-server-info` has listed the branches."""
    project = root / "project"
    project.mkdir()
    for name, text in PROJECT.items():
        (project / name).write_text(text)
    git = ["git", "-c", "user.name=Sample", "-c", "user.email=sample@example.com"]
    env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
    for step in (["init"], ["add", "."], ["commit", "-m", "Start the project"], ["update-server-info"]):
        subprocess.run([*git, *step], cwd=project, env=env, check=True, capture_output=True)


def _write_index(root):
    """The server's listing of a folder is a page that pip can read."""
    folder = root / "simple" / PACKAGE.replace("_", "-")
    folder.mkdir(parents=True)
    write_wheel(folder, PACKAGE, "1.0", module="def words(text):\n    return text.split()\n")

"""What a coding agent does in a day, in one sandbox, with the unmodified E2B SDK.

It clones a repository, installs its requirements.txt, runs its unit tests, previews its files and draws a
chart. Set E2B_API_URL, E2B_SANDBOX_URL and E2B_API_KEY first. On the local stack, `. .sandfleet/env` does.
"""

import argparse
import os
import shlex
import subprocess
import time
from contextlib import suppress
from urllib.parse import urlsplit

import httpx
from e2b import NotFoundException
from e2b_code_interpreter import Sandbox

PROJECT = "/home/user/project"
PORT = 8000
STEP_SECONDS = 600
RECONNECT_SECONDS = 120
DRAW = f"""
from pathlib import Path
import matplotlib.pyplot as plt

files = sorted(Path({PROJECT!r}).glob("*.py"))
plt.bar([file.name for file in files], [len(file.read_text().splitlines()) for file in files])
plt.title("Lines of code")
plt.show()
"""


def clone(sandbox, repository):
    sandbox.commands.run(shlex.join(["git", "clone", "--", repository, PROJECT]), timeout=STEP_SECONDS)
    print("Cloned:", sandbox.commands.run("git log -1 --format=%s", cwd=PROJECT).stdout.strip())


def install(sandbox, index_url):
    command = ["pip", "install", "--disable-pip-version-check", "--requirement", "requirements.txt"]
    if index_url:
        command += ["--index-url", index_url]
        if urlsplit(index_url).scheme == "http":
            command += ["--trusted-host", urlsplit(index_url).netloc]
    result = sandbox.commands.run(shlex.join(command), cwd=PROJECT, timeout=STEP_SECONDS)
    print("Installed:", result.stdout.strip().rpartition("\n")[2])


def run_tests(sandbox, restart_gateway):
    tests = sandbox.commands.run(
        "python3 -m unittest --verbose 2>&1", cwd=PROJECT, background=True, stdin=True, timeout=STEP_SECONDS
    )
    if restart_gateway:
        next(iter(tests))  # The first output shows that the tests have begun.
        subprocess.run(restart_gateway, shell=True, check=True)
        tests = reconnect(sandbox, tests.pid)
        running = [command.pid for command in sandbox.commands.list()]
        print("Restarted: the tests", "are still running" if tests.pid in running else "have ended")
    with suppress(NotFoundException):  # Only a test that reads its input needs this.
        tests.close_stdin()
    result = tests.wait()  # Raises if a test failed.
    print("Tested:", " ".join(result.stdout.strip().splitlines()[-3:]))


def reconnect(sandbox, pid):
    """A command belongs to its sandbox, so it runs on while no gateway answers."""
    deadline = time.monotonic() + RECONNECT_SECONDS
    while True:
        try:
            return sandbox.commands.connect(pid, timeout=STEP_SECONDS)
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)


def preview(sandbox):
    server = sandbox.commands.run(
        f"python3 -u -m http.server {PORT} --bind 127.0.0.1", cwd=PROJECT, background=True, timeout=0
    )
    next(iter(server))  # It prints a line once it listens.
    server.disconnect()
    # A browser would open this host. Sending it to the gateway as a header needs no wildcard DNS.
    host = sandbox.get_host(PORT)
    page = httpx.get(f"{os.environ['E2B_SANDBOX_URL']}/README.md", headers={"Host": host}, timeout=60)
    print("Previewed:", page.raise_for_status().text.partition("\n")[0])


def draw(sandbox):
    execution = sandbox.run_code(DRAW)
    if execution.error:
        raise SystemExit(execution.error.traceback)
    chart = execution.results[0].chart
    print(f"Charted: {chart.title},", {bar.label: int(bar.value) for bar in chart.elements})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", help="a git URL that the sandbox can reach")
    parser.add_argument("--index-url", help="a package index, in place of pip's default")
    parser.add_argument(
        "--restart-gateway", metavar="COMMAND", help="a shell command to run during the tests"
    )
    parser.add_argument("--template", help="a pool, in place of code-interpreter-v1")
    options = parser.parse_args()
    for name in ("E2B_API_URL", "E2B_SANDBOX_URL", "E2B_API_KEY"):
        if not os.environ.get(name):
            parser.error(f"{name} is not set")

    with Sandbox.create(options.template, timeout=3600) as sandbox:  # Killed on exit.
        clone(sandbox, options.repository)
        install(sandbox, options.index_url)
        run_tests(sandbox, options.restart_gateway)
        preview(sandbox)
        draw(sandbox)


if __name__ == "__main__":
    main()

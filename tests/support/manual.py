"""Reads the manual's pages, and follows a tutorial as its reader would."""

import re
import shlex
import subprocess
import sys
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
FENCED = re.compile(r"^```(?P<language>\w*)\n(?P<text>.*?)^```$", re.DOTALL | re.MULTILINE)
STEP_SECONDS = 200
SETTLE_SECONDS = 60
# These only look, and at something that settles later, so a reader would try again.
REPEATABLE = (
    "sandfleet pools",
    "sandfleet tail",
    "sandfleet search",
    "sandfleet clusters list",
    "kubectl get",
    "kubectl --context search get",
)


@dataclass
class Step:
    """Commands, and the lines that the page shows of their output."""

    commands: str
    shown: str = ""


def steps_of(page):
    """A `sh` block is run, a `text` block is its output, and any other follows "Save this as `PATH`:"."""
    steps = []
    for block in FENCED.finditer(page):
        if block["language"] == "sh":
            steps.append(Step(block["text"]))
        elif block["language"] == "text":
            steps[-1].shown = block["text"]
        else:
            saved = re.search(r"Save this as `(\S+)`:\n\n\Z", page[: block.start()])
            assert saved, f"the page does not say where to save this:\n{block['text']}"
            steps.append(Step(f"printf %s {shlex.quote(block['text'])} > {saved[1]}"))
    return steps


def shows(output, shown):
    """Whether the shown lines occur in order. `...` is any text, and the width of a gap does not count."""
    lines = (" ".join(line.split()) for line in output.splitlines())
    patterns = (".*".join(map(re.escape, " ".join(line.split()).split("..."))) for line in shown.splitlines())
    return all(any(re.fullmatch(pattern, line) for line in lines) for pattern in patterns)


class Reader:
    """One shell in a stand-in for the checkout, whose variables last from step to step.

    The stand-in has only what the tutorials add or edit, and takes the rest from this Python. Its
    `make install` registers the entry points of its own pyproject.toml, and installs nothing.
    """

    def __init__(self, directory, env):
        self.directory = directory
        for folder in (".venv/bin", ".venv/site", "services/sandfleet"):
            (directory / folder).mkdir(parents=True)
        (directory / "pyproject.toml").write_text((ROOT / "pyproject.toml").read_text())
        programs, python = directory / ".venv/bin", shlex.quote(sys.executable)
        for name, command in {
            "make": f'[ "$*" = install ] && exec {python} {shlex.quote(__file__)}',
            "python": f'exec {python} "$@"',
            "sandfleet": f'exec {python} -P -m sandfleet.cli "$@"',
        }.items():
            (programs / name).write_text(f"#!/bin/sh\n{command}\n")
            (programs / name).chmod(0o755)
        paths = f"{directory / '.venv/site'}:{directory / 'services'}"
        (programs / "activate").write_text(f"export PYTHONPATH={shlex.quote(paths)}\n")
        self._env = env | {"PATH": f"{programs}:{env['PATH']}"}

    def follow(self, page):
        for step in steps_of(page.read_text()):
            repeatable = all(line.startswith(REPEATABLE) for line in step.commands.splitlines())
            deadline = time.monotonic() + (SETTLE_SECONDS if repeatable else 0)
            while not shows(output := self.run(step.commands), step.shown):
                assert time.monotonic() < deadline, f"{step.commands}\ngave\n{output}\nand not\n{step.shown}"
                time.sleep(0.5)

    def run(self, commands):
        """Returns their output and errors together. Each command must succeed."""
        script = f"set -aeo pipefail\n{commands}\nenv -0 > .variables"
        done = subprocess.run(
            ["bash", "-c", script],
            cwd=self.directory,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=STEP_SECONDS,
        )
        assert done.returncode == 0, f"{commands}\nfailed with\n{done.stdout}"
        variables = (self.directory / ".variables").read_text().split("\0")[:-1]
        self._env = dict(variable.split("=", 1) for variable in variables)
        return done.stdout


def _register_entry_points():
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    folder = Path(f".venv/site/sandfleet-{project['version']}.dist-info")
    folder.mkdir(exist_ok=True)
    (folder / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: sandfleet\nVersion: {project['version']}\n"
    )
    with (folder / "entry_points.txt").open("w") as file:
        for group, points in project["entry-points"].items():
            print(f"[{group}]", *(f"{name} = {value}" for name, value in points.items()), sep="\n", file=file)


if __name__ == "__main__":
    _register_entry_points()

"""The agent's child process for one save, restore or baseline.

The snapshot is its output or its input. It ends with 0 only if all went well, and otherwise writes the cause
to stderr. Each save waits for its start, so it imports little.
"""

import fcntl
import json
import os
import resource
import signal
import sys
from contextlib import suppress

from sandfleet.agent.snapshots import baseline, records
from sandfleet.agent.snapshots.errors import Refusal, damaged, shown
from sandfleet.agent.snapshots.freezer import freeze, thaw
from sandfleet.agent.snapshots.layout import IMAGE, VOLUME, Layout, Tree
from sandfleet.agent.snapshots.restoring import TreeRestorer
from sandfleet.agent.snapshots.saving import TreeSaver

STDIN, STDOUT, STDERR = range(3)
FRAMES_PER_FOLDER = 4
WATCH_SECONDS = 0.5


class Job:
    def __init__(self, text: str) -> None:
        fields = json.loads(text)
        trees = [Tree(*tree) for tree in fields["trees"]]
        self.layout = Layout(trees, fields["ignored"], fields["ownNames"], fields["csiDirectory"])
        self.image = next((tree for tree in self.layout.trees.values() if tree.kind == IMAGE), None)
        self.agent: int = fields["agent"]
        self.processes: str = fields["processes"]
        self.marker: str = fields["marker"]
        self.state: str = fields["state"]


def save(job: Job, *, volumes: bool) -> None:
    started, places = baseline.start_time(job.marker), None
    if job.image and baseline.folders_can_move(job.image.path):
        places = baseline.read_places(baseline.places_file(job.state, job.marker))
    os.makedirs(job.state, 0o700, exist_ok=True)
    # The worker of an agent that was killed may not have ended yet.
    fcntl.flock(os.open(job.state, os.O_RDONLY), fcntl.LOCK_EX)
    out = records.Writer(STDOUT)
    try:
        freeze(job.processes, job.agent, job.state)
        for tree in job.layout.trees.values():
            if (volumes or tree.kind != VOLUME) and not os.statvfs(tree.path).f_flag & os.ST_RDONLY:
                TreeSaver(tree, job.layout, out, started, places).save()
    finally:
        _ignore_signals()
        thaw(job.state)
    out.finish()


def restore(job: Job) -> None:
    os.umask(0)
    source = records.Reader(STDIN)
    while (record := source.record())[0] != records.END:
        kind, name = record
        if kind != records.TREE:
            raise damaged("an entry is outside every tree")
        if not (tree := job.layout.trees.get(name)):
            raise Refusal(f"the snapshot has the volume {shown(name)}, which this sandbox lacks")
        TreeRestorer(tree, job.layout, source).restore()
    source.finish()


def record_baseline(job: Job) -> None:
    assert job.image
    os.makedirs(job.state, 0o700, exist_ok=True)
    file = baseline.places_file(job.state, job.marker)
    baseline.record_places(job.image.path, job.layout, baseline.start_time(job.marker), file)


def _end_with(agent: int) -> None:
    """By an exception, so that processes go on and modes are put back."""

    def on_signal(number: int, _: object) -> None:
        if number == signal.SIGTERM or os.getppid() != agent:
            _ignore_signals()
            raise Refusal("it was interrupted")

    signal.signal(signal.SIGTERM, on_signal)
    signal.signal(signal.SIGALRM, on_signal)
    signal.setitimer(signal.ITIMER_REAL, WATCH_SECONDS, WATCH_SECONDS)


def _ignore_signals() -> None:
    for number in (signal.SIGTERM, signal.SIGALRM):
        signal.signal(number, lambda *_: None)


def main(action: str, text: str) -> None:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    sys.setrecursionlimit((2 * records.MAX_DEPTH + 100) * FRAMES_PER_FOLDER)
    try:
        job = Job(text)
        _end_with(job.agent)
        if action == "restore":
            restore(job)
        elif action == "baseline":
            record_baseline(job)
        else:
            save(job, volumes=action == "save-with-volumes")
    except (Refusal, OSError) as error:
        with suppress(OSError):
            os.write(STDERR, str(error).encode(errors="replace"))
        os._exit(1)
    os._exit(0)  # Python's own ending takes a tenth of a small snapshot's time.

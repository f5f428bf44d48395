"""How far the preparation has come, in empty files that outlast a restart of the agent alone."""

from enum import StrEnum
from pathlib import Path

from sandfleet.agent.snapshots.job import Job
from sandfleet.agent.snapshots.pauses import container_mark


class Step(StrEnum):
    RESTORED = "restored"
    STARTED = "started"
    PREPARED = "prepared"


class Notes:
    """Those of an earlier container do not count. A sandbox without snapshots has no folder for any."""

    def __init__(self, job: Job) -> None:
        mark = container_mark(job.marker)
        self._folder = Path(job.state)
        self._paths = {} if job.refusal else {step: self._folder / f"{step}_{mark}" for step in Step}
        if job.restored_note:
            self._paths[Step.RESTORED] = Path(job.restored_note)
        self._done = {step for step, path in self._paths.items() if path.exists()}

    def __contains__(self, step: Step) -> bool:
        return step in self._done

    def add(self, step: Step) -> None:
        if path := self._paths.get(step):
            self._folder.mkdir(0o700, exist_ok=True)
            path.touch(0o600)
        self._done.add(step)

    def clear(self) -> None:
        self._done.clear()
        for path in self._paths.values():
            path.unlink(missing_ok=True)

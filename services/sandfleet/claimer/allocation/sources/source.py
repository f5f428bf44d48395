"""The interface of a source of sandboxes."""

from typing import Protocol

from sandfleet.claimer.allocation.claim_run import ClaimRun


class SandboxSource(Protocol):
    """Comes up with an unlocked sandbox. The lock and the setup are the same for every source.

    To add a source, give it a name in `steps.Source`, choose it in `next_step`, and wire it in service.py.
    """

    async def acquire(self, run: ClaimRun) -> None:
        """Sets `run.seen.candidate` or `run.seen.empty_pool`, or else calls `run.read_again`. It may wait.

        Whatever another claimer would need in order to carry on must first be saved in the record.
        """

    async def clean_up(self, run: ClaimRun) -> None:
        """Once the claim has an outcome, removes what was made for the claim and never locked."""

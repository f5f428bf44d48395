"""Whether a pause or a resume is complete. Each test raises the error for one that never will be."""

from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import State
from sandfleet.resources.sandboxes.pauses import Pause, PauseStep
from sandfleet.resources.sandboxes.sandbox import NOT_RESTORED, PAUSED, POD_REFUSED, STATE_LOST, VOLUME_LOST

_RESUME_CODES = {
    VOLUME_LOST: Code.DATA_LOSS,
    STATE_LOST: Code.DATA_LOSS,
    POD_REFUSED: Code.FORBIDDEN,
    NOT_RESTORED: Code.SETUP_FAILED,
}


def has_paused(asked: Pause | None, sandbox: CachedSandbox, _: float) -> bool:
    """`asked` is the pause as the request left it."""
    pause, (failed_id, _id, failure) = sandbox.active_pause, (sandbox.pause_failure or "").partition(": ")
    if asked and failed_id == asked.id:
        if sandbox.pause and sandbox.pause.id == asked.id and sandbox.ready:
            return False  # Its caller must find it running again.
        raise _save_failure(f"sandbox {sandbox.id} was not paused, and runs on", failure)
    if not sandbox.paused:
        raise overtaken(sandbox, "resumed")
    if asked and pause and pause.id != asked.id and sandbox.would_roll_back:
        raise SandfleetError(Code.DATA_LOSS, f"sandbox {sandbox.id} was not saved: {sandbox.explanation}")
    if pause and pause.step is PauseStep.SAVING:
        if pause.problem and pause.failures > (asked.failures if asked else 0):
            raise _save_failure(f"sandbox {sandbox.id} is frozen, but its files are not saved", pause.problem)
        return False
    return bool(pause and not pause.frees_pod) or (sandbox.phase, sandbox.reason) == ("Paused", PAUSED)


def has_resumed(sandbox: CachedSandbox, now: float) -> bool:
    if sandbox.paused and sandbox.resume_failure:
        reason, _, why = sandbox.resume_failure.partition(": ")
        raise SandfleetError(
            _RESUME_CODES.get(reason, Code.TIMEOUT), f"sandbox {sandbox.id} stays paused: {why}"
        )
    if sandbox.would_roll_back:
        raise SandfleetError(
            Code.DATA_LOSS, f"sandbox {sandbox.id} lost its Pod meanwhile: {sandbox.explanation}"
        )
    if sandbox.paused:
        raise overtaken(sandbox, "paused again")
    return sandbox.state(now) is State.RUNNING


def overtaken(sandbox: CachedSandbox, how: str) -> SandfleetError:
    return SandfleetError(Code.WRONG_STATE, f"sandbox {sandbox.id} was {how} meanwhile")


def _save_failure(outcome: str, failure: str) -> SandfleetError:
    """Never retryable, or a client would begin one save after another."""
    code, _, message = failure.partition(": ")
    return SandfleetError(code, f"{outcome}: {message}", retryable=False)

"""Pauses as E2B asks for and describes them. Pure."""

from sandfleet.client import Lost, PauseMode, SandboxInfo, State
from sandfleet.client.options import ClaimOptions
from sandfleet.e2b_api.bodies import LONGEST_RETENTION_SECONDS, Connect, NewSandbox
from sandfleet.e2b_api.errors import ApiError, unsupported
from sandfleet.kube import Json
from sandfleet.messages.requests import PAUSED_RETENTION_SECONDS

ON_TIMEOUT_ANNOTATION = "e2b/on-timeout"
# Its create asked that a pause on timeout keep only files, which in E2B says nothing of other pauses.
TIMEOUT_MODE_ANNOTATION = "e2b/on-timeout-mode"
FULL, FILESYSTEM = "full", "filesystem"
LOST_KEY = "sandfleet.io/lost"
SAVED_AT_KEY = "sandfleet.io/saved-at"
RESTARTED_AT_KEY = "sandfleet.io/restarted-at"
_MODES = {True: PauseMode.MEMORY.value, False: PauseMode.FILES.value, None: None}


def claim_options_of_pauses(new: NewSandbox) -> ClaimOptions:
    """What the body leaves out is the pool's to decide."""
    memory = new.auto_pause_memory if new.auto_pause else None
    annotations = {ON_TIMEOUT_ANNOTATION: "pause"} if new.auto_pause else {}
    wakes = new.auto_resume.enabled if new.auto_resume else None
    return ClaimOptions(
        pause_on_expiry=new.auto_pause,
        pause_mode=_MODES[memory],
        paused_retention_seconds=new.retention_seconds,
        auto_resume=wakes,
        # E2B has no idle pause, so its callers never resume after one. Some SDKs send false unasked.
        pause_when_idle_seconds=0 if wakes is False else None,
        annotations=annotations | ({TIMEOUT_MODE_ANNOTATION: FILESYSTEM} if memory is False else {}),
    )


def mode_of_pause(memory: bool | None, sandbox: SandboxInfo) -> str | None:
    return _MODES[True if memory is None and TIMEOUT_MODE_ANNOTATION in sandbox.annotations else memory]


def check_connect(asked: Connect, sandbox: SandboxInfo) -> None:
    """Its answer could not say that files have gone back in time, so the caller must ask for that."""
    if asked.auto_pause and not _pauses_on_timeout(sandbox):
        raise unsupported("autoPause in a resume", "ask for it in the create")
    lost, saved_at = sandbox.lost, sandbox.saved_at
    if asked.memory and sandbox.state == State.PAUSED and lost and lost.what == Lost.CHANGES and saved_at:
        raise ApiError(
            409,
            f"sandbox {sandbox.id} lost its Pod at {lost.at.isoformat()} ({lost.reason}), and its files were "
            f'last saved at {saved_at.isoformat()}. To go on from those, connect with on_resume="reboot"',
        )


def retention_view(sandbox: SandboxInfo) -> Json:
    seconds, end = sandbox.paused_retention_seconds or PAUSED_RETENTION_SECONDS, sandbox.expires_at
    is_for_ever = seconds > LONGEST_RETENTION_SECONDS
    # An owner's limit ends even a sandbox that was to be kept for ever.
    lives = (end - sandbox.claimed_at).total_seconds() if end and sandbox.claimed_at else 0
    expires = sandbox.state == State.PAUSED and not (is_for_ever and lives > LONGEST_RETENTION_SECONDS)
    return {
        "pausedRetentionSeconds": None if is_for_ever else seconds,
        "expiresAt": end.isoformat() if end and expires else None,
    }


def lifecycle_view(sandbox: SandboxInfo) -> Json:
    on_timeout = "pause" if _pauses_on_timeout(sandbox) else "kill"
    view: Json = {"lifecycle": {"autoResume": bool(sandbox.auto_resume), "onTimeout": on_timeout}}
    if sandbox.state == State.PAUSED:
        view["pauseMode"] = FULL if sandbox.pause_mode == PauseMode.MEMORY else FILESYSTEM
    return view


def loss_metadata(sandbox: SandboxInfo) -> dict[str, str]:
    lost, saved_at, restarted_at = sandbox.lost, sandbox.saved_at, sandbox.restarted_at
    known = {
        LOST_KEY: lost.what if lost else None,
        SAVED_AT_KEY: saved_at.isoformat() if lost and saved_at else None,
        RESTARTED_AT_KEY: restarted_at.isoformat() if restarted_at else None,
    }
    return {key: value for key, value in known.items() if value}


def _pauses_on_timeout(sandbox: SandboxInfo) -> bool:
    return bool(sandbox.pauses_at) or sandbox.annotations.get(ON_TIMEOUT_ANNOTATION) == "pause"

"""Whether a sandbox can keep what a claim expects of its pauses."""

from sandfleet.claimer.model import lifetime_patches
from sandfleet.claimer.model.request import ResolvedOptions
from sandfleet.claimer.model.sandbox import CachedSandbox
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import PauseMode
from sandfleet.messages.requests import ClaimRequest
from sandfleet.resources.sandboxes.pauses import (
    why_not_kept,
)


def refuse_pauses(
    request: ClaimRequest,
    options: ResolvedOptions,
    about: str,
    most: PauseMode,
    has_volumes: bool,
) -> SandfleetError | None:
    """For a claim whose sandbox can keep `most`, and whose pauses would not keep what it expects."""
    most = PauseMode.VOLUMES if request.skip_init_runtime else most
    if why := why_not_kept(options.pause_mode, most):
        return SandfleetError(Code.INVALID, f"pauseMode: {about} {why}")
    if options.needs_volumes and (options.pause_mode or most) is PauseMode.VOLUMES and not has_volumes:
        return lifetime_patches.nothing_to_keep(f"pauseOnExpiry: {about}")
    return None


def saves_on_expiry(options: ResolvedOptions, sandbox: CachedSandbox) -> bool:
    """Whether its pause on expiry could not fall back on keeping volumes."""
    if options.pause_mode:
        return options.pause_on_expiry and options.pause_mode is not PauseMode.VOLUMES
    return options.needs_volumes and not sandbox.has_volumes

"""What an owner is told when a save or a restore fails."""

import structlog

from sandfleet.envd.caller import AgentError, AgentRefused, AgentTooOld
from sandfleet.kube import KubeError
from sandfleet.messages.errors import Code, SandfleetError

log = structlog.get_logger()


def as_failure(error: Exception) -> SandfleetError:
    """Also for an unexpected error, since one bad sandbox must not stop the keeper."""
    match error:
        case SandfleetError():
            return error
        case AgentTooOld():
            return SandfleetError(Code.INVALID, str(error))
        case AgentRefused():
            return SandfleetError(Code.SETUP_FAILED, str(error))
        case AgentError():
            return SandfleetError(Code.UNAVAILABLE, str(error))
        case KubeError():
            return SandfleetError(Code.UNAVAILABLE, f"Kubernetes failed the snapshot keeper: {error}")
    log.error("a transfer failed unexpectedly", exc_info=error)
    return SandfleetError(Code.UNAVAILABLE, "the snapshot keeper failed; its log has the cause")

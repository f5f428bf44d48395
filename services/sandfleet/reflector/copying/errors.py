"""The errors that end a job early."""

import base64
import re
import time

from sandfleet.kube import Forbidden, Json, KubeError, Rejected

RECHECK_SECONDS = 5
# These come as an invalid object does, but are mended in the member, which no watch shows.
_MENDABLE = re.compile("admission webhook .* denied|ValidatingAdmissionPolicy .* denied|is already allocated")


class Superseded(Exception):
    """The job's data is out of date. The key is queued again by the change, or else at `again_at`."""

    def __init__(self, again_at: float | None = None) -> None:
        self.again_at = again_at or time.time() + RECHECK_SECONDS


class Refused(Exception):
    """Only a change by somebody else can help. `again_at` is for one that no watch would show."""

    def __init__(self, message: str, again_at: float | None = None) -> None:
        super().__init__(message)
        self.again_at = again_at


def error_type(error: KubeError) -> type[KubeError]:
    """A rejection that can be mended in the member counts as `Forbidden`, which is retried."""
    return Forbidden if isinstance(error, Rejected) and _MENDABLE.search(str(error)) else type(error)


def without_secret_values(message: str, fields: Json) -> str:
    """An admission webhook may quote what it refuses."""
    for encoded in filter(None, (fields.get("data") or {}).values()):
        plain = base64.b64decode(encoded).decode(errors="replace").strip()
        # By their starts, since the message may have been cut short.
        for start in filter(None, (encoded[:8], plain[:8])):
            if start in message:
                message = f"{message[: message.index(start)]}[the rest may quote the Secret]"
    return message

"""The errors that callers see, named as in Connect."""

import errno
import os

_STATUSES = {
    "invalid_argument": 400,
    "failed_precondition": 400,
    "unauthenticated": 401,
    "permission_denied": 403,
    "not_found": 404,
    "already_exists": 409,
    "resource_exhausted": 429,
    "internal": 500,
    "unimplemented": 501,
    "unavailable": 503,
    "deadline_exceeded": 504,
}
_CODES = {
    "not_found": (errno.ENOENT,),
    "already_exists": (errno.EEXIST, errno.ENOTEMPTY),
    "permission_denied": (errno.EACCES, errno.EPERM, errno.EROFS),
    "resource_exhausted": (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENOMEM, errno.EAGAIN),
    "internal": (errno.EIO,),
}
MAX_MESSAGE_CHARS = 2000


class Failure(Exception):
    """An error for the caller, with a Connect code and an HTTP status."""

    def __init__(self, code: str, message: str, *, status: int | None = None) -> None:
        self.code = code
        self.message = valid_text(message[:MAX_MESSAGE_CHARS])
        self.status = status or _STATUSES[code]
        super().__init__(self.message)


def invalid(message: str) -> Failure:
    return Failure("invalid_argument", message)


def paused() -> Failure:
    return Failure("unavailable", "the sandbox is paused")


def as_failure(error: Failure | OSError) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, TimeoutError):
        return Failure("deadline_exceeded", "the call ran out of time")
    code = next((code for code, numbers in _CODES.items() if error.errno in numbers), "invalid_argument")
    paths = " -> ".join(str(path) for path in (error.filename, error.filename2) if path)
    reason = os.strerror(error.errno) if error.errno else str(error)
    status = 507 if error.errno in (errno.ENOSPC, errno.EDQUOT) else None
    return Failure(code, f"{reason}: {paths}" if paths else reason, status=status)


def valid_text(text: str) -> str:
    """JSON cannot carry the bytes of a file name that is not UTF-8."""
    return text.encode(errors="replace").decode()

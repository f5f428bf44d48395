"""Failures of a Kubernetes call, named for what the caller can conclude."""

import orjson


class KubeError(Exception):
    def __init__(self, message: str, status: int = 0) -> None:
        super().__init__(message)
        self.status = status


class NotFound(KubeError):
    """The object, its namespace or its whole resource does not exist."""


class Conflict(KubeError):
    """A precondition failed, or the name is taken."""


class Expired(KubeError):
    """The version or continue token is too old: list again."""


class Forbidden(KubeError):
    """RBAC, a quota or an admission rule said no. That may change."""


class Rejected(KubeError):
    """The request itself is wrong, and repeating it cannot help."""


class Unavailable(KubeError):
    """No usable answer came. A write may or may not have happened."""


_BY_STATUS: dict[int, type[KubeError]] = {
    400: Rejected,
    403: Forbidden,
    404: NotFound,
    409: Conflict,
    410: Expired,
    413: Rejected,
    415: Rejected,
    422: Rejected,
}
MAX_MESSAGE_CHARS = 1000


def error_for(status: int, body: bytes) -> KubeError:
    try:
        message = str(orjson.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        message = f"HTTP {status}: {body.decode(errors='replace').strip()}"
    return _BY_STATUS.get(status, Unavailable)(message[:MAX_MESSAGE_CHARS], status)

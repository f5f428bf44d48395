"""Failures as the E2B SDKs read them."""

from aiohttp import web

from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.labels import quoted

_STATUSES: dict[str, int] = {
    Code.INVALID: 400,
    Code.DATA_LOSS: 400,
    Code.FORBIDDEN: 403,
    Code.UNKNOWN_POOL: 404,
    Code.NOT_FOUND: 404,
    Code.CANCELLED: 409,
    Code.CONFLICT: 409,
    Code.WRONG_STATE: 409,
    Code.QUOTA_EXCEEDED: 429,
    Code.OVERLOADED: 429,
    Code.NO_STOCK: 503,
    Code.TIMEOUT: 504,
    Code.UNAVAILABLE: 504,
}
# The JavaScript SDK ignores Should-Retry. It repeats every 502 and 503, unless the wait outlasts its timeout.
BEYOND_ANY_TIMEOUT_SECONDS = 24 * 3600


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, may_retry: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.may_retry = may_retry

    @classmethod
    def of(cls, error: SandfleetError) -> "ApiError":
        # Any other has had its wait, and a create that went unanswered may have its sandbox.
        return cls(_STATUSES.get(error.code, 500), str(error), may_retry=error.code == Code.OVERLOADED)

    def response(self, *, is_late: bool = False) -> web.Response:
        """A late one is never to be repeated: the caller's timeout would take the place of the reason."""
        status, headers = self.status, {"Should-Retry": "false"}
        if self.may_retry and not is_late:
            headers = {"Should-Retry": "true", "Retry-After": "1"}
        elif self.may_retry and status == 503:
            status = 504
        elif status == 503:  # An empty pool, for which programs catch the SDKs' ServiceBusy error.
            headers["Retry-After"] = str(BEYOND_ANY_TIMEOUT_SECONDS)
        return web.json_response({"code": status, "message": str(self)}, status=status, headers=headers)


def unsupported(what: str, why: str = "") -> ApiError:
    """Never 404 or 409, which the SDKs take for "gone" and "done already"."""
    return ApiError(400, f"Sandfleet does not support {what}" + (why and f": {why}"))


def no_such_template(template: str, why: str) -> ApiError:
    """Harbor looks for "does not exist", and Mastra for "not found"."""
    if "does not exist" not in why:
        why = f"template {quoted(template)} does not exist: {why}"
    return ApiError(404, f"not found: {why}")


def no_such_sandbox(sandbox_id: str) -> ApiError:
    return ApiError(404, f"sandbox {sandbox_id[:63]!r} was not found")

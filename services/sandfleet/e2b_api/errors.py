"""Failures as the E2B SDKs read them."""

from aiohttp import web

from sandfleet.messages.errors import Code, SandfleetError

_STATUSES: dict[str, int] = {
    Code.INVALID: 400,
    Code.FORBIDDEN: 403,
    Code.UNKNOWN_POOL: 404,
    Code.NOT_FOUND: 404,
    Code.CANCELLED: 409,
    Code.CONFLICT: 409,
    Code.WRONG_STATE: 409,
    Code.QUOTA_EXCEEDED: 429,
    Code.OVERLOADED: 429,
    Code.NO_STOCK: 503,
    Code.TIMEOUT: 503,
    Code.UNAVAILABLE: 503,
}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, may_retry: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.may_retry = may_retry

    @classmethod
    def of(cls, error: SandfleetError) -> "ApiError":
        # Any other has had its wait, and a create that went unanswered may have its sandbox.
        return cls(_STATUSES.get(error.code, 500), str(error), may_retry=error.code == Code.OVERLOADED)

    def response(self) -> web.Response:
        headers = (
            {"Should-Retry": "true", "Retry-After": "1"} if self.may_retry else {"Should-Retry": "false"}
        )
        return web.json_response(
            {"code": self.status, "message": str(self)}, status=self.status, headers=headers
        )


def unsupported(what: str, why: str = "") -> ApiError:
    """Never 404 or 409, which the SDKs take for "gone" and "done already"."""
    return ApiError(400, f"Sandfleet does not support {what}" + (why and f": {why}"))


def no_such_sandbox(sandbox_id: str) -> ApiError:
    return ApiError(404, f"sandbox {sandbox_id[:63]!r} was not found")

"""Refusals, in the form that Kubernetes clients understand."""

from sandfleet.kube.errors import MAX_MESSAGE_CHARS
from sandfleet.kube.resource import Json

_REASONS = {
    400: "BadRequest",
    401: "Unauthorized",
    403: "Forbidden",
    404: "NotFound",
    405: "MethodNotAllowed",
    406: "NotAcceptable",
    408: "Timeout",
    410: "Expired",
    413: "RequestEntityTooLarge",
    415: "UnsupportedMediaType",
    429: "TooManyRequests",
    500: "InternalError",
    501: "InternalError",
    502: "InternalError",
    503: "ServiceUnavailable",
    504: "Timeout",
}


class Refusal(Exception):
    """An error that one of our servers sends as a Kubernetes Status."""

    def __init__(self, code: int, message: str, details: Json | None = None) -> None:
        super().__init__(message[:MAX_MESSAGE_CHARS])
        self.code = code
        self.details = details or {}

    def status(self) -> Json:
        return {
            "apiVersion": "v1",
            "kind": "Status",
            "metadata": {},
            "status": "Failure",
            "message": str(self),
            "reason": _REASONS[self.code],
            "details": self.details,
            "code": self.code,
        }

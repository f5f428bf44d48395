"""Refusals, in the form that Kubernetes clients understand."""

from sandfleet.kube import Json

MAX_MESSAGE_CHARS = 1000
MAX_QUOTED_CHARS = 200

_REASONS = {
    400: "BadRequest",
    401: "Unauthorized",
    403: "Forbidden",
    404: "NotFound",
    405: "MethodNotAllowed",
    406: "NotAcceptable",
    429: "TooManyRequests",
    500: "InternalError",
    503: "ServiceUnavailable",
    504: "Timeout",
}


class Refusal(Exception):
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


class BadRequest(Refusal):
    def __init__(self, message: str) -> None:
        super().__init__(400, message)


class NotInCatalog(Refusal):
    """Worth a second look at a newer catalog."""


def quoted(text: str) -> str:
    """A caller's text, fit to stand in a message."""
    shown = "".join(char if char.isprintable() else "?" for char in text[:MAX_QUOTED_CHARS])
    return f'"{shown}..."' if len(text) > MAX_QUOTED_CHARS else f'"{shown}"'

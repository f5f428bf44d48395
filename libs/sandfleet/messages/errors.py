"""The error object with which every verb fails."""

from enum import StrEnum

from sandfleet.messages.base import Model


class Code(StrEnum):
    """Why a request failed."""

    INVALID = "invalid"
    UNKNOWN_POOL = "unknown_pool"
    NO_STOCK = "no_stock"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    CONFLICT = "conflict"
    NOT_FOUND = "not_found"
    WRONG_STATE = "wrong_state"
    DATA_LOSS = "data_loss"
    FORBIDDEN = "forbidden"
    QUOTA_EXCEEDED = "quota_exceeded"
    OVERLOADED = "overloaded"
    SETUP_FAILED = "setup_failed"
    UNAVAILABLE = "unavailable"


RETRYABLE = frozenset({Code.NO_STOCK, Code.TIMEOUT, Code.QUOTA_EXCEEDED, Code.OVERLOADED, Code.UNAVAILABLE})


class ErrorInfo(Model):
    """A `SandfleetError` as a reply carries it."""

    code: str
    """Why the request failed. Later releases may add codes."""
    message: str
    retryable: bool
    """Whether the same request may succeed later."""


class SandfleetError(Exception):
    """A request failed. Branch on `code`; `message` is for people."""

    def __init__(self, code: str, message: str, retryable: bool | None = None) -> None:
        super().__init__(code, message, retryable)
        self.code = str(code)
        self.message = message
        self.retryable = code in RETRYABLE if retryable is None else retryable

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"

    @property
    def info(self) -> ErrorInfo:
        return ErrorInfo(code=self.code, message=self.message, retryable=self.retryable)


def queue_refusal(owner: str, cause: Exception) -> SandfleetError:
    """For a claim that JetStream did not accept."""
    if "per subject" in str(cause):
        message = f"{owner} has used its share of the claim queue: too many of its claims have no result yet"
        return SandfleetError(Code.OVERLOADED, message)
    return SandfleetError(Code.OVERLOADED, f"the claim queue is full: {cause}")

"""Failures of a NATS call, named for what the caller can conclude."""

# The code of `Refused` when a stream, or one subject of it, is at its limit.
STREAM_FULL = 10077


class BusError(Exception):
    """No usable answer came. A publish may or may not have been stored."""


class NoResponders(BusError):
    """No service or stream listens on the subject, or the stream or consumer does not exist."""


class Denied(BusError):
    """The NATS user lacks the right, so nothing was sent."""


class SequenceConflict(BusError):
    """A compare-and-set lost: the subject's last sequence is not the expected one."""


class Refused(BusError):
    """JetStream answered with an error."""

    def __init__(self, message: str, code: int) -> None:
        super().__init__(message)
        self.code = code

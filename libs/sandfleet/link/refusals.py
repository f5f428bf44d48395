"""Why a stream was not opened. Each cause has one HTTP status, on a link and at the proxy port alike."""

MAX_REASON_CHARS = 300


class ConnectorError(OSError):
    """The way through a connector has failed. The text names the cause."""

    status = 500


class BadRequest(ConnectorError):
    status = 400


class Forbidden(ConnectorError):
    """The connector may not open that address."""

    status = 403


class Unauthenticated(ConnectorError):
    status = 407


class Busy(ConnectorError):
    """A limit on streams has been reached."""

    status = 429


class PortClosed(ConnectorError, ConnectionRefusedError):
    status = 502


class NoLink(ConnectorError):
    """No connector of the member can be reached."""

    status = 503


class Unreachable(ConnectorError):
    """The connector has tried the address, and had no answer."""

    status = 504


_BY_STATUS = {kind.status: kind for kind in ConnectorError.__subclasses__()}


def refusal(status: int, reason: bytes) -> ConnectorError:
    return _BY_STATUS.get(status, ConnectorError)(printable(reason.decode("ascii", "replace")))


def printable(text: str) -> str:
    """A reason may come from a member, and goes into headers, logs and terminals."""
    return "".join(char if " " <= char <= "~" else "?" for char in text[:MAX_REASON_CHARS]).strip()

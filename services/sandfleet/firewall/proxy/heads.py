"""What an HTTP request's head may be, and what the server is sent in its place."""

import re
from collections.abc import Mapping

import h11

from sandfleet.firewall.dns.names import clean_name

Fields = list[tuple[bytes, bytes]]

_FRAMING = {b"host", b"content-length", b"transfer-encoding"}
_HOP_BY_HOP = {b"connection", b"proxy-connection", b"keep-alive", b"upgrade", b"http2-settings"}
_ABSOLUTE_TARGET = re.compile(rb"https?://([^/?#]*)(/.*)?", re.IGNORECASE)
_METHODS_WITH_BODY = (b"POST", b"PUT", b"PATCH")


class RefusedError(Exception):
    """The client is told this, with this status. It never holds a header's value."""

    def __init__(self, status: int, reason: str) -> None:
        super().__init__(reason)
        self.status = status


def field(head: h11.Request | h11.Response, name: bytes) -> bytes | None:
    return next((value for key, value in head.headers if key == name), None)


def has_token(head: h11.Request | h11.Response, name: bytes, token: bytes) -> bool:
    values = (value for key, value in head.headers if key == name)
    return any(part.strip() == token for value in values for part in value.lower().split(b","))


def content_length(head: h11.Request | h11.Response) -> int | None:
    length = field(head, b"content-length")
    return None if length is None or field(head, b"transfer-encoding") else int(length)


def has_body(request: h11.Request) -> bool:
    return bool(content_length(request) or field(request, b"transfer-encoding"))


def keeps_alive(head: h11.Request | h11.Response) -> bool:
    return head.http_version == b"1.1" and not has_token(head, b"connection", b"close")


def may_leave_body_unread(request: h11.Request, status: int) -> bool:
    """Such a server reads the body as the start of the next request, which can then capture its headers."""
    return has_body(request) and (request.method not in _METHODS_WITH_BODY or status >= 300)


def host_of(request: h11.Request, port: int) -> str | None:
    """None if the request names no domain."""
    host = (field(request, b"host") or b"").decode("latin-1")
    return clean_name(host.removesuffix(f":{port}"))


def rewrite(request: h11.Request, added: Mapping[str, str]) -> h11.Request:
    """A request that any server reads as the proxy did, with the `added` headers in place of its own."""
    method = request.method.upper()
    if method == b"CONNECT" or (added and method in (b"TRACE", b"TRACK")):
        raise RefusedError(405, f"{method.decode()} is not allowed")
    if field(request, b"transfer-encoding") and (
        field(request, b"content-length") or request.http_version != b"1.1"
    ):
        raise RefusedError(400, "the length of the request's body is ambiguous")
    own = [checked for name, value in added.items() if (checked := _added_field(name, value))]
    dropped = _FRAMING | _HOP_BY_HOP | {_folded(name) for name, _ in own}
    fields = [
        (name, value)
        for name, value in request.headers.raw_items()
        if name.lower() in _FRAMING or _folded(name) not in dropped
    ]
    # After any other upgrade, such as to HTTP/2, the client could name hosts unseen.
    if has_token(request, b"upgrade", b"websocket") and not has_body(request):
        fields += [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
    elif not keeps_alive(request) or may_leave_body_unread(request, 200):
        fields.append((b"Connection", b"close"))
    return h11.Request(method=request.method, target=_target(request), headers=fields + own)


def _added_field(name: str, value: str) -> tuple[bytes, bytes] | None:
    try:
        pair = name.encode(), value.encode().strip(b" \t\r\n")
        h11.Response(status_code=200, headers=[pair])
    except (h11.LocalProtocolError, UnicodeError):
        raise RefusedError(
            502, f"the rules give the header {name!a} a value that HTTP cannot carry"
        ) from None
    return None if _folded(pair[0]) in _FRAMING | _HOP_BY_HOP else pair


def _folded(name: bytes) -> bytes:
    """Some servers read an underscore as a dash."""
    return name.lower().replace(b"_", b"-")


def _target(request: h11.Request) -> bytes:
    if request.target.startswith(b"/") or request.target == b"*":
        return request.target
    absolute = _ABSOLUTE_TARGET.fullmatch(request.target)
    if not absolute or absolute[1].lower() != (field(request, b"host") or b"").lower():
        raise RefusedError(400, "the request's target must be a path on its Host")
    return absolute[2] or b"/"

"""Lets a page of any origin call an API. That is safe since callers send tokens, and never cookies."""

from aiohttp import web

MAX_AGE_SECONDS = 7200  # The most that Chrome keeps.

_ALLOWED = {"Access-Control-Allow-Origin": "*", "Access-Control-Expose-Headers": "*"}


def is_preflight(request: web.BaseRequest) -> bool:
    return request.method == "OPTIONS" and "Access-Control-Request-Method" in request.headers


def announced_headers(request: web.BaseRequest) -> list[str]:
    """The names, in lower case, of the headers that a preflight asks about."""
    names = request.headers.get("Access-Control-Request-Headers", "").lower().split(",")
    return [name.strip() for name in names if name.isascii() and name.isprintable() and name.strip()]


def answer_preflight(request: web.BaseRequest) -> web.Response:
    headers = {
        "Access-Control-Allow-Methods": "GET, HEAD, POST, PUT, PATCH, DELETE",
        # By name, since * does not stand for Authorization.
        "Access-Control-Allow-Headers": ", ".join(announced_headers(request)),
        "Access-Control-Max-Age": str(MAX_AGE_SECONDS),
    }
    return web.Response(status=204, headers=_ALLOWED | headers)


def allow_any_origin(response: web.StreamResponse) -> None:
    """Also without an Origin, so that a cached answer serves every caller."""
    response.headers.update(_ALLOWED)

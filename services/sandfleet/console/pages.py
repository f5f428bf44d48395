"""The web app's files, which are the same for everybody and hold no data."""

import gzip
import hashlib
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web

from sandfleet.runtime.telemetry.health import StartError

BUNDLE = Path(__file__).with_name("static")
PAGE = "index.html"
_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
    ".woff2": "font/woff2",
}


@dataclass(frozen=True)
class _File:
    content_type: str
    body: bytes
    gzipped: bytes
    tag: str


class Pages:
    def __init__(self) -> None:
        if not (BUNDLE / PAGE).exists():
            raise StartError(f"the web app is missing from {BUNDLE}: run `make console`")
        self._files = {path.name: _read(path) for path in BUNDLE.iterdir() if not path.name.startswith(".")}

    async def page(self, _: web.Request) -> web.Response:
        return web.Response(body=self._files[PAGE].body, content_type="text/html", charset="utf-8")

    async def file(self, request: web.Request) -> web.Response:
        if not (found := self._files.get(request.match_info["name"])):
            return web.Response(status=404, text="There is no such file.\n")
        headers = {"ETag": found.tag, "Cache-Control": "no-cache", "Vary": "Accept-Encoding"}
        if request.headers.get("If-None-Match") == found.tag:
            return web.Response(status=304, headers=headers)
        body = found.body
        if "gzip" in request.headers.get("Accept-Encoding", ""):
            body, headers["Content-Encoding"] = found.gzipped, "gzip"
        return web.Response(body=body, headers=headers, content_type=found.content_type, charset="utf-8")


def _read(path: Path) -> _File:
    body = path.read_bytes()
    tag = f'W/"{hashlib.sha256(body).hexdigest()[:16]}"'
    return _File(_TYPES.get(path.suffix, "text/plain"), body, gzip.compress(body, 5), tag)

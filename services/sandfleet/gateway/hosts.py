"""The host that a sandbox's server is asked for. Pure."""

import re

from multidict import CIMultiDict

ORIGINAL_HOST_HEADER = "X-Original-Host"

_URL = re.compile(r"https?://([^/?#]*)(.*)", re.IGNORECASE | re.DOTALL)
_LOOPBACK = r"(?:localhost|127\.0\.0\.1|\[::1\])"
_LOCAL_URL = re.compile(rf"(https?)://{_LOOPBACK}(?::([0-9]+))?([/?#].*|)", re.IGNORECASE | re.DOTALL)
_LOCAL_DOMAIN = re.compile(rf";\s*Domain=\.?{_LOOPBACK}\s*(?=;|$)", re.IGNORECASE)
_DEFAULT_PORTS = {"http": "80", "https": "443"}


def mask_host(headers: CIMultiDict[str], host: str) -> None:
    """As E2B does."""
    headers.update({"X-Forwarded-Host": headers["Host"], "Host": host})


class LocalView:
    """Makes a request look as if a browser in the sandbox had sent it, and turns the answer back.

    A server on loopback expects no other: Vite and Jupyter refuse a foreign Host, and an Origin that differs
    from the Host. Another site's Origin is left alone, so that the server can still refuse it.
    """

    def __init__(self, scheme: str, port: int, prefix: str) -> None:
        self._scheme = scheme
        self._port = port
        self._prefix = prefix
        self._public_origin: str | None = None

    def rewrite_request(self, headers: CIMultiDict[str]) -> None:
        public, local = headers["Host"], f"localhost:{self._port}"
        public_scheme = headers.get("X-Forwarded-Proto", "http").partition(",")[0]
        self._public_origin = f"{public_scheme}://{public}"
        for name in ("Origin", "Referer"):
            if (url := _URL.fullmatch(headers.get(name, ""))) and url[1].lower() == public.lower():
                headers[name] = f"{self._scheme}://{local}{url[2].removeprefix(self._prefix)}"
        # Next.js and Rails compare the Origin with these, where they are present.
        for name in ("X-Forwarded-Host", "X-Forwarded-Port", "Forwarded"):
            headers.popall(name, None)
        headers.update({"Host": local, "X-Forwarded-Proto": self._scheme, ORIGINAL_HOST_HEADER: public})

    def rewrite_answer(self, headers: CIMultiDict[str]) -> None:
        """Changes nothing unless the request was rewritten."""
        if not self._public_origin:
            return
        for name, prefix in (("Location", self._prefix), ("Access-Control-Allow-Origin", "")):
            url = _LOCAL_URL.fullmatch(headers.get(name, ""))
            if url and (url[2] or _DEFAULT_PORTS.get(url[1].lower())) == str(self._port):
                headers[name] = f"{self._public_origin}{prefix}{url[3]}"
        # A browser drops a cookie for a domain other than the one that it asked.
        for cookie in headers.popall("Set-Cookie", ()):
            headers.add("Set-Cookie", _LOCAL_DOMAIN.sub("", cookie))

"""What keeps other sites out of the console, sandboxes' own pages among them."""

import ipaddress
from collections.abc import Mapping

from yarl import URL

HEADERS = {
    # The terminal and the components write styles, which can neither run nor fetch anything here.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
        "font-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


def is_own_host(host: str, console_url: str | None) -> bool:
    """Whoever owns another name could point it at us. Names under localhost are those of previews."""
    try:
        name = URL(f"http://{host}").host or ""
        if name != "localhost" and not (console_url and name == URL(console_url).host):
            ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def is_from_own_page(headers: Mapping[str, str], console_url: str | None) -> bool:
    """Or from no page at all. A port counts, since the gateway may be on another port of this host."""
    if headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin"):
        return False
    origin, host = headers.get("Origin"), headers.get("Host")
    return origin in (None, f"http://{host}", f"https://{host}", console_url and console_url.rstrip("/"))

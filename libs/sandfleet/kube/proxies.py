"""Which proxy leads to an API server, by kubectl's rules for HTTPS_PROXY, HTTP_PROXY and NO_PROXY."""

import ipaddress
import os
from contextlib import suppress

from yarl import URL

from sandfleet.kube.errors import CredentialsError


def proxy_for(server: str, configured: str | None) -> str | None:
    """`configured` is the kubeconfig's proxy-url, which wins. No error quotes it: it may hold a password."""
    url = URL(server)
    variable = f"{url.scheme.upper()}_PROXY"
    proxy = configured or (None if _is_exempt(url) else _variable(variable))
    if not proxy:
        return None
    with suppress(ValueError):
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        if (parsed := URL(proxy)).scheme in ("http", "https") and parsed.host:
            return proxy
    raise CredentialsError(f"{'proxy-url' if configured else variable} must be an http:// or https:// URL")


def _variable(name: str) -> str:
    return (os.environ.get(name) or os.environ.get(name.lower(), "")).strip()


def _is_exempt(url: URL) -> bool:
    entries = ("localhost", "127.0.0.0/8", "::1", *_variable("NO_PROXY").lower().split(","))
    return any(_covers(entry.strip().removesuffix(f":{url.port}"), url.host or "") for entry in entries)


def _covers(entry: str, host: str) -> bool:
    if entry == "*":
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        domain = entry.removeprefix("*")
        return bool(domain) and (host == domain or host.endswith("." + domain.removeprefix(".")))
    try:
        return address in ipaddress.ip_network(entry.strip("[]"), strict=False)
    except ValueError:
        return False

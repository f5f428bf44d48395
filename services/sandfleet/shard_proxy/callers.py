"""Keeps out browsers, which reach loopback on behalf of any site that they show."""

import re
from collections.abc import Mapping

from sandfleet.kube.refusals import Refusal
from sandfleet.messages.labels import quoted
from sandfleet.runtime.settings import is_loopback

_AUTHORITY = re.compile(r"(\[[^\[\]]+\]|[^:\[\]]+)(:\d+)?")


def check_caller(headers: Mapping[str, str]) -> None:
    authority = headers.get("Host", "")
    parts = _AUTHORITY.fullmatch(authority)
    host = parts[1].strip("[]").lower() if parts else ""
    # A site whose name has been pointed at loopback still sends that name.
    if host != "localhost" and not is_loopback(host):
        raise Refusal(403, f"the Host must be a loopback address or localhost, not {quoted(authority)}")
    # Some WebSocket libraries name the server itself as the origin.
    own_origin = f"http://{authority}"
    if "Sec-Fetch-Site" in headers or headers.get("Origin", own_origin) != own_origin:
        raise Refusal(403, "requests from a browser are not served")

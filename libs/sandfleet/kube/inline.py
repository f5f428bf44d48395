"""Credentials that somebody else wrote. Read as our own are, they could run commands and read our files.

No error here quotes a value, since any may be a secret.
"""

import base64
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from sandfleet.kube.credentials import Credentials
from sandfleet.kube.errors import CredentialsError
from sandfleet.kube.proxies import proxy_for
from sandfleet.kube.resource import Json
from sandfleet.kube.tls import tls_context
from sandfleet.kube.yaml_reading import YamlError, is_true, read_yaml

MAX_KUBECONFIG_BYTES = 256 << 10

_FILE = "names a file"
_REFUSED = {
    "exec": "runs a program",
    "auth-provider": "runs a plugin",
    **dict.fromkeys(("certificate-authority", "client-certificate", "client-key", "tokenFile"), _FILE),
    **dict.fromkeys(("username", "password"), "is for basic authentication"),
    **dict.fromkeys(("as", "as-uid", "as-groups", "as-user-extra"), "impersonates"),
}

_PROXY_LOGIN = re.compile(r"(?<=://)[\w.~%-]+:[\w.~%-]+@", re.ASCII)


@dataclass(frozen=True, kw_only=True, repr=False)
class Connection:
    """Two are equal if they reach the same server in the same way."""

    server: str
    ca: bytes | None = None
    cert: bytes | None = None
    key: bytes | None = None
    token: bytes | None = None
    insecure: bool = False
    server_name: str | None = None
    proxy: str | None = None

    def credentials(self) -> Credentials:
        _check_url("the API server", self.server)
        if self.server.lower().startswith("http:") and not self.insecure:
            raise CredentialsError("the API server's URL must be https://, unless TLS verification is off")
        if self.proxy:
            _check_url("proxy-url", _PROXY_LOGIN.sub("", self.proxy, count=1))
        if self.server_name and not _is_host(self.server_name):
            raise CredentialsError("tls-server-name must be a host name")
        token = (self.token or b"").strip()
        if not re.fullmatch(rb"[!-~]*", token):
            raise CredentialsError("the token must be printable ASCII without spaces")
        if not (token or self.cert or self.key):
            raise CredentialsError("give a token, or a client certificate and its key")
        return Credentials(
            server=self.server.rstrip("/"),
            tls=tls_context(self.ca, self.cert, self.key, self.insecure),
            server_name=self.server_name,
            proxy=proxy_for(self.server, self.proxy),
            authorization=f"Bearer {token.decode()}" if token else None,
        )


def read_kubeconfig(text: bytes) -> Connection:
    """Its current context, or its only one."""
    if len(text) > MAX_KUBECONFIG_BYTES:
        raise CredentialsError(f"the kubeconfig is over {MAX_KUBECONFIG_BYTES >> 10} KiB")
    try:
        config = read_yaml(text)
    except YamlError as error:
        raise CredentialsError(f"the kubeconfig is {error}") from None
    if not isinstance(config, dict):
        raise CredentialsError("the kubeconfig is not a mapping. Was it base64-encoded twice?")
    context = _entry(config, "context", config.get("current-context"), "its current-context")
    cluster = _entry(config, "cluster", context.get("cluster"), "its context")
    user = _entry(config, "user", context.get("user"), "its context")
    for field, what in _REFUSED.items():
        if cluster.get(field) or user.get(field):
            mend = "`kubectl config view --minify --flatten`" if what == _FILE else "`sandfleet clusters add`"
            raise CredentialsError(
                f"the kubeconfig's {field} {what}, and only inline credentials are accepted; try {mend}"
            )
    token = _text(user, "token")
    return Connection(
        server=_text(cluster, "server") or "",
        ca=decoded(cluster, "certificate-authority-data"),
        cert=decoded(user, "client-certificate-data"),
        key=decoded(user, "client-key-data"),
        token=token.encode(errors="replace") if token else None,
        insecure=is_true(cluster.get("insecure-skip-tls-verify")),
        server_name=_text(cluster, "tls-server-name"),
        proxy=_text(cluster, "proxy-url"),
    )


def decoded(fields: Json, name: str) -> bytes | None:
    text = _text(fields, name)
    try:
        return base64.b64decode("".join(text.split()), validate=True) if text else None
    except ValueError:
        raise CredentialsError(f"{name} is not base64") from None


def _entry(config: Json, kind: str, name: Any, named_by: str) -> Json:
    entries = config.get(f"{kind}s")
    entries = [entry for entry in entries if isinstance(entry, dict)] if isinstance(entries, list) else []
    if name or len(entries) != 1:
        entries = [entry for entry in entries if isinstance(name, str | int) and entry.get("name") == name]
    found = entries[0].get(kind) if entries else None
    if not isinstance(found, dict):
        raise CredentialsError(f"the kubeconfig has no {kind} that {named_by} names")
    return found


def _text(fields: Json, name: str) -> str | None:
    value = fields.get(name)
    if value is not None and not isinstance(value, str):
        raise CredentialsError(f"{name} must be text")
    return value or None


def _check_url(what: str, url: str) -> None:
    try:
        parts = urlsplit(url)
        is_usable = parts.scheme in ("https", "http") and _is_host(parts.hostname or "") and parts.port != 0
    except ValueError:
        is_usable = False
    if not is_usable or not re.fullmatch(r"[!-~]+", url) or re.search("[@?#]", url):
        raise CredentialsError(f"{what} must be a URL such as https://host:6443, with no user or query")


def _is_host(name: str) -> bool:
    return (
        re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?|[0-9a-fA-F:.]*:[0-9a-fA-F:.]*", name, re.ASCII)
        is not None
    )

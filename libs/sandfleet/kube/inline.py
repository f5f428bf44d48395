"""Credentials that somebody else wrote. Kubernetes' own loader would run their commands and read our files.

No error here quotes a value, since any may be a secret.
"""

import base64
import os
import re
import ssl
import tempfile
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import yaml

from sandfleet.kube.credentials import Credentials, CredentialsError
from sandfleet.kube.resource import Json

MAX_KUBECONFIG_BYTES = 256 << 10

_FILE = "names a file"
_REFUSED = {
    "exec": "runs a program",
    "auth-provider": "runs a plugin",
    **dict.fromkeys(("certificate-authority", "client-certificate", "client-key", "tokenFile"), _FILE),
    **dict.fromkeys(("username", "password"), "is for basic authentication"),
    **dict.fromkeys(("as", "as-uid", "as-groups", "as-user-extra"), "impersonates"),
}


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
            _check_url("proxy-url", self.proxy)
        if self.server_name and not _is_host(self.server_name):
            raise CredentialsError("tls-server-name must be a host name")
        token = (self.token or b"").strip()
        if not re.fullmatch(rb"[!-~]*", token):
            raise CredentialsError("the token must be printable ASCII without spaces")
        if bool(self.cert) != bool(self.key):
            raise CredentialsError("a client certificate and its key must be given together")
        if not token and not self.cert:
            raise CredentialsError("give a token, or a client certificate and its key")
        return Credentials(
            server=self.server.rstrip("/"),
            tls=self._tls(),
            server_name=self.server_name,
            proxy=self.proxy,
            authorization=f"Bearer {token.decode()}" if token else None,
            loaded_at=time.monotonic(),
        )

    def _tls(self) -> ssl.SSLContext:
        try:
            # Text around the PEM blocks, which need not be ASCII, means nothing.
            authorities = self.ca.decode("ascii", "ignore") or "none" if self.ca else None
            tls = ssl.create_default_context(cadata=authorities)
        except (ssl.SSLError, ValueError):
            raise CredentialsError("the certificate authority is not a PEM certificate") from None
        # Many clusters' own certificates fail the strict checks that Python 3.13 turned on.
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if self.insecure:
            tls.check_hostname = False
            tls.verify_mode = ssl.CERT_NONE
        if self.cert and self.key:
            try:
                _load_pair(tls, self.cert + b"\n" + self.key)
            except ssl.SSLError:
                raise CredentialsError(
                    "the client certificate and key must be PEM, unencrypted, and belong together"
                ) from None
        return tls


def read_kubeconfig(text: bytes) -> Connection:
    """Its current context, or its only one."""
    if len(text) > MAX_KUBECONFIG_BYTES:
        raise CredentialsError(f"the kubeconfig is over {MAX_KUBECONFIG_BYTES >> 10} KiB")
    try:
        config = yaml.safe_load(text)
    except Exception as error:  # A tag such as !!bool can raise anything, with the value in it.
        mark = getattr(error, "problem_mark", None)
        raise CredentialsError(
            "the kubeconfig is not YAML" + (f" at line {mark.line + 1}" if mark else "")
        ) from None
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
        insecure=cluster.get("insecure-skip-tls-verify") is True,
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


def _load_pair(tls: ssl.SSLContext, pem: bytes) -> None:
    """`ssl` reads only files. Where it can, this one never reaches a disk."""
    if hasattr(os, "memfd_create"):
        with os.fdopen(os.memfd_create("pair"), "wb", buffering=0) as memory:
            memory.write(pem)
            tls.load_cert_chain(f"/proc/self/fd/{memory.fileno()}", password=b"")
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(pem)
            tls.load_cert_chain(file.name, password=b"")

"""The user's kubeconfig: access to a cluster, and what the hub has to know to reach the same one."""

import asyncio
import base64
import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from sandfleet.kube import CredentialsError, Json, Kube
from sandfleet.kube.resource import NAMESPACES
from sandfleet.messages.labels import quoted
from sandfleet.resources.registration.errors import RegistrationError, suggestion

# An exec plugin may wait for a login in a browser.
LOGIN_SECONDS = 180


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    server: str
    ca: bytes | None
    insecure: bool
    server_name: str | None
    proxy: str | None = field(repr=False)


async def connect(kubeconfig: str | None, context: str | None) -> Kube:
    if context is not None:
        _named(_load(kubeconfig), "context", context)
    try:
        async with asyncio.timeout(LOGIN_SECONDS):
            return await Kube.connect(kubeconfig, context)
    except TimeoutError:
        raise RegistrationError(f"the kubeconfig's login did not finish in {LOGIN_SECONDS} s") from None
    except CredentialsError as error:
        raise RegistrationError(str(error)) from None


async def cluster_id(kube: Kube) -> str:
    """The same through any address and as any user."""
    namespace = await kube.call("GET", NAMESPACES.path("", "kube-system"))
    return str(namespace["metadata"]["uid"])


def endpoint_of(kubeconfig: str | None, context: str, server: str | None) -> Endpoint:
    """`server` replaces the context's own."""
    files = _load(kubeconfig)
    _, entry = _named(files, "context", context)
    file, cluster = _named(files, "cluster", str(entry.get("cluster")))
    insecure = bool(cluster.get("insecure-skip-tls-verify"))
    return Endpoint(
        server=_checked_server(str(cluster.get("server")) if server is None else server),
        ca=None if insecure else _authority(cluster, file),
        insecure=insecure,
        server_name=cluster.get("tls-server-name"),
        proxy=cluster.get("proxy-url"),
    )


def _checked_server(server: str) -> str:
    try:
        url = urlsplit(server)
        if url.scheme == "https" and url.hostname and url.port != 0 and not set(server) & set("@?# "):
            return server.rstrip("/")
    except ValueError:
        pass
    # Not quoted, since it may hold a password.
    raise RegistrationError(
        "the member's address must be like https://host:6443, with no user or query; give it with --server"
    )


def _authority(cluster: Json, kubeconfig: Path) -> bytes | None:
    try:
        if data := cluster.get("certificate-authority-data"):
            return base64.b64decode(data)
        if path := cluster.get("certificate-authority"):
            return (kubeconfig.parent / str(path)).read_bytes()
    except (OSError, ValueError, TypeError) as error:
        raise RegistrationError(f"cannot read the certificate authority in {kubeconfig}: {error}") from None
    return None


def _load(kubeconfig: str | None) -> dict[Path, Json]:
    import yaml  # Late, so that the other commands start quickly.

    paths = kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
    files = {}
    for path in (Path(part).expanduser() for part in paths.split(os.pathsep) if part):
        try:
            files[path] = yaml.safe_load(path.read_bytes()) or {}
        except FileNotFoundError:
            continue
        except OSError as error:
            raise RegistrationError(f"cannot read kubeconfig {path}: {error.strerror}") from None
        except yaml.YAMLError:  # Its message quotes the line, which may hold a credential.
            raise RegistrationError(f"kubeconfig {path} is not valid YAML") from None
    if not files:
        raise RegistrationError(f"there is no kubeconfig {paths}; set KUBECONFIG or give --kubeconfig")
    return files


def _named(files: dict[Path, Json], kind: str, name: str) -> tuple[Path, Json]:
    """As for kubectl, the first file that has the name decides."""
    known = []
    for path, config in files.items():
        try:
            for entry in config.get(f"{kind}s") or ():
                if str(entry["name"]) == name:
                    return path, {**entry[kind]}
                known.append(str(entry["name"]))
        except (AttributeError, KeyError, TypeError):
            raise RegistrationError(f"kubeconfig {path} has malformed {kind}s") from None
    raise RegistrationError(f"the kubeconfig has no {kind} {quoted(name)}{suggestion(name, known)}")

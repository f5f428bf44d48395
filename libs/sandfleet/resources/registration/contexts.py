"""The user's kubeconfig: access to a cluster, and what the hub has to know to reach the same one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from sandfleet.kube import CredentialsError, Kube
from sandfleet.kube.kubeconfig import Entry, Kubeconfig, kubeconfig_paths
from sandfleet.kube.resource import NAMESPACES
from sandfleet.messages.labels import quoted
from sandfleet.resources.registration.errors import RegistrationError, suggestion


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """How the hub reaches a member's API server."""

    server: str
    ca: bytes | None
    insecure: bool
    server_name: str | None
    proxy: str | None = field(repr=False)


async def connect(kubeconfig: str | None, context: str | None) -> Kube:
    if context is not None:
        with _reading(kubeconfig) as config:
            _context(config, context)
    try:
        return await Kube.connect(kubeconfig, context)
    except CredentialsError as error:
        raise RegistrationError(str(error)) from None


async def cluster_id(kube: Kube) -> str:
    """Returns the UID of kube-system, which is the same through any address and as any user."""
    namespace = await kube.call("GET", NAMESPACES.path("", "kube-system"))
    return str(namespace["metadata"]["uid"])


def endpoint_of(kubeconfig: str | None, context: str, server: str | None) -> Endpoint:
    """`server` replaces the context's own."""
    with _reading(kubeconfig) as config:
        cluster = config.find("cluster", _context(config, context).text("cluster"))
        insecure = cluster.is_set("insecure-skip-tls-verify")
        return Endpoint(
            server=_checked_server(cluster.text("server") or "" if server is None else server),
            ca=None if insecure else cluster.content("certificate-authority"),
            insecure=insecure,
            server_name=cluster.text("tls-server-name"),
            proxy=cluster.text("proxy-url"),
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


@contextmanager
def _reading(kubeconfig: str | None) -> Iterator[Kubeconfig]:
    paths = kubeconfig_paths(kubeconfig)
    try:
        yield Kubeconfig(paths)
    except CredentialsError as error:
        raise RegistrationError(f"cannot load kubeconfig {paths}: {error}") from None


def _context(config: Kubeconfig, name: str) -> Entry:
    if name not in (known := config.names("context")):
        raise RegistrationError(f"the kubeconfig has no context {quoted(name)}{suggestion(name, known)}")
    return config.find("context", name)

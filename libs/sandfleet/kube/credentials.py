"""Where an API server is and how to prove who we are, from a kubeconfig or from inside a pod."""

import base64
import math
import os
import ssl
import time
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from sandfleet.kube.errors import CredentialsError
from sandfleet.kube.exec_plugin import Proof, run_plugin
from sandfleet.kube.kubeconfig import Entry, Kubeconfig, kubeconfig_paths
from sandfleet.kube.proxies import proxy_for
from sandfleet.kube.tls import shared_tls_context

# Tokens and certificates in files rotate.
RELOAD_SECONDS = 60
# How far into its life a plugin's credential is renewed.
RENEWAL_SHARE = 0.8


@dataclass(frozen=True, kw_only=True, repr=False)
class Credentials:
    """Times are this process's monotonic clock."""

    server: str
    tls: ssl.SSLContext
    authorization: str | None
    tls_without_certificate: ssl.SSLContext | None = None
    """If `tls` has a client certificate."""
    server_name: str | None = None
    proxy: str | None = None
    impersonation: tuple[tuple[str, str], ...] = ()
    context: str | None = None
    renew_at: float = math.inf
    expires_at: float = math.inf

    @property
    def headers(self) -> list[tuple[str, str]]:
        return [*([("Authorization", self.authorization)] if self.authorization else []), *self.impersonation]

    def of_caller(self, authorization: str) -> "Credentials":
        """For the same server, with somebody else's Authorization header and no proof of ours."""
        return Credentials(
            server=self.server,
            tls=self.tls_without_certificate or self.tls,
            authorization=authorization,
            server_name=self.server_name,
            proxy=self.proxy,
        )


async def load_credentials(kubeconfig: str | None, context: str | None) -> Credentials:
    """Use `kubeconfig`, else $KUBECONFIG, else the pod's service account, else ~/.kube/config."""
    in_pod = not (kubeconfig or os.environ.get("KUBECONFIG")) and "KUBERNETES_SERVICE_HOST" in os.environ
    paths = kubeconfig_paths(kubeconfig)
    try:
        return await (_of_pod() if in_pod else _of_context(Kubeconfig(paths), context))
    except (CredentialsError, OSError) as error:
        cause = str(error)
    except (ValueError, LookupError, TypeError, AttributeError) as error:  # Its text may quote a credential.
        cause = f"it is not laid out as a kubeconfig ({type(error).__name__})"
    source = "the pod's service account" if in_pod else f"kubeconfig {paths}"
    raise CredentialsError(f"cannot load {source}: {cause}")


async def _of_pod() -> Credentials:
    """With no proxy: one that the environment names lies outside the cluster, and this address inside."""
    # Imported late: it costs half a second, which the CLI and the gateway need not pay.
    from kubernetes.aio import client, config

    found = client.Configuration()
    try:
        config.load_incluster_config(client_configuration=found)
    except config.ConfigException as error:
        raise CredentialsError(str(error)) from None
    return Credentials(
        server=found.host,
        tls=shared_tls_context(Path(found.ssl_ca_cert).read_bytes(), None, None, False),
        authorization=(await found.get_api_key_with_prefix("BearerToken")).strip(),
        renew_at=time.monotonic() + RELOAD_SECONDS,
    )


async def _of_context(config: Kubeconfig, name: str | None) -> Credentials:
    name = name or config.current_context
    context = config.find("context", name)
    cluster, user = config.find("cluster", context.text("cluster")), Entry({}, context.directory)
    if context.text("user") in config.names("user"):
        user = config.find("user", context.text("user"))
    if not (server := cluster.text("server")):
        raise CredentialsError("its cluster has no server")
    server = (server if "://" in server else f"https://{server}").rstrip("/")
    cert, key = user.content("client-certificate"), user.content("client-key")
    proof = await _proof_in(user)
    if by_plugin := user.fields.get("exec") and not (proof.authorization or (cert and key)):
        proof = await run_plugin(user, cluster)
        cert, key = proof.cert, proof.key
    insecure = cluster.is_set("insecure-skip-tls-verify")
    now, life = time.monotonic(), math.inf if proof.expires_at is None else proof.expires_at - time.time()
    authority = cluster.content("certificate-authority")
    return Credentials(
        server=server,
        tls=shared_tls_context(authority, cert, key, insecure),
        tls_without_certificate=shared_tls_context(authority, None, None, insecure) if cert else None,
        authorization=proof.authorization,
        server_name=cluster.text("tls-server-name"),
        proxy=proxy_for(server, cluster.text("proxy-url")),
        impersonation=_impersonation(user),
        context=name,
        renew_at=now + (life * RENEWAL_SHARE if by_plugin else RELOAD_SECONDS),
        expires_at=now + life,
    )


async def _proof_in(user: Entry) -> Proof:
    """In kubectl's order."""
    token = (user.text("token") or "").strip()
    try:
        token = (user.file("tokenFile") or b"").decode().strip() or token
    except CredentialsError:
        if not token:
            raise
    if token:
        return Proof(f"Bearer {token}")
    if user.fields.get("auth-provider"):
        return Proof(await _ask_provider(user))
    if name := user.text("username"):
        return Proof("Basic " + base64.b64encode(f"{name}:{user.text('password') or ''}".encode()).decode())
    return Proof()


async def _ask_provider(user: Entry) -> str:
    from kubernetes.aio import client, config

    found = client.Configuration()
    alone = {
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "clusters": [{"name": "it", "cluster": {}}],
        "users": [{"name": "it", "user": user.fields}],
    }
    try:
        await config.load_kube_config_from_dict(alone, "it", found)
        return str(found.api_key["BearerToken"])
    except Exception as error:  # Its text may quote a credential.
        raise CredentialsError(f"its auth-provider gave no token ({type(error).__name__})") from None


def _impersonation(user: Entry) -> tuple[tuple[str, str], ...]:
    extras = user.fields.get("as-user-extra") or {}
    headers = [
        ("User", user.text("as")),
        ("Uid", user.text("as-uid")),
        *(("Group", group) for group in user.fields.get("as-groups") or ()),
        *((f"Extra-{quote(key, safe='')}", value) for key, values in extras.items() for value in values),
    ]
    return tuple((f"Impersonate-{name}", str(value)) for name, value in headers if value)

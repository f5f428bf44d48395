"""Where an API server is and how to prove who we are, from a kubeconfig or from inside a pod."""

import os
import re
import ssl
import time
from dataclasses import dataclass
from pathlib import Path

# Exec plugins and projected tokens rotate, and the loaders read them only once.
RELOAD_SECONDS = 60


class CredentialsError(Exception):
    """No usable kubeconfig or service account was found."""


@dataclass(frozen=True)
class Credentials:
    server: str
    tls: ssl.SSLContext
    server_name: str | None
    proxy: str | None
    authorization: str | None
    loaded_at: float

    @property
    def due_for_reload(self) -> bool:
        return time.monotonic() - self.loaded_at > RELOAD_SECONDS


async def load_credentials(kubeconfig: str | None, context: str | None) -> Credentials:
    """Use `kubeconfig`, else $KUBECONFIG, else the pod's service account, else ~/.kube/config."""
    # Imported late: it costs half a second, which the CLI and the gateway need not pay.
    from kubernetes.aio import client, config

    path = kubeconfig or os.environ.get("KUBECONFIG")
    in_pod = not path and "KUBERNETES_SERVICE_HOST" in os.environ
    path = path or str(Path("~/.kube/config").expanduser())
    found = client.Configuration()
    try:
        if in_pod:
            config.load_incluster_config(client_configuration=found)
        elif not any(Path(part).expanduser().exists() for part in path.split(os.pathsep)):
            raise FileNotFoundError("no such file; set KUBECONFIG")
        else:
            await config.load_kube_config(path, context, found, persist_config=False)
        tls = ssl.create_default_context(cafile=found.ssl_ca_cert)
        # Many clusters' own certificates fail the strict checks that Python 3.13 turned on.
        tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if found.cert_file:
            tls.load_cert_chain(found.cert_file, found.key_file)
    except Exception as error:
        source = "the pod's service account" if in_pod else f"kubeconfig {path}"
        cause = _cause(error, is_explained=isinstance(error, OSError | config.ConfigException))
        raise CredentialsError(f"cannot load {source}: {cause}") from None
    if not found.verify_ssl:
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    authorization = await found.get_api_key_with_prefix("BearerToken")
    return Credentials(
        server=found.host.rstrip("/"),
        tls=tls,
        server_name=found.tls_server_name,
        proxy=found.proxy,
        authorization=authorization.strip() if authorization else None,
        loaded_at=time.monotonic(),
    )


def _cause(error: Exception, *, is_explained: bool) -> str:
    """Without the offending line or entry, which the error quotes and which may hold a credential."""
    if is_explained:
        return re.split(r"/[{\[]", str(error))[0]
    if mark := getattr(error, "problem_mark", None):
        return f"it is not YAML at line {mark.line + 1}"
    if isinstance(error, UnicodeError):
        return "it is not text in this locale's encoding"
    return f"it is empty, or not laid out as a kubeconfig ({type(error).__name__})"

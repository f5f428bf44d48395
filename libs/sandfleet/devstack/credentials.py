"""Makes a stack's certificates, tokens, passwords and kubeconfigs."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from sandfleet.devstack.cluster import KUBELET_CLIENT, Cluster
from sandfleet.devstack.nats_server import ADMIN_USER
from sandfleet.devstack.services import SEARCH, search_address, search_certificate, search_key
from sandfleet.devstack.state import HUB, State, write_private
from sandfleet.resources.certificates import new_key, pem_of, self_signed
from sandfleet.resources.keys.service_accounts import account_user

SEARCH_PATH = "/apis/clusterpedia.io/v1beta1/resources"


class Context(NamedTuple):
    server: str
    certificate: Path
    token: str


def create_credentials(
    directory: Path, state: State, services: Sequence[str], sidecars: Sequence[str] = ()
) -> dict[str, str]:
    """Adds the secrets that the state lacks, and writes the clusters' files. Returns each service's token."""
    state.signing_keys = state.signing_keys or f"k1:{secrets.token_hex(32)}"
    for user in (ADMIN_USER, *services, *sidecars):
        state.nats_passwords.setdefault(user, secrets.token_hex(16))
    for name in state.clusters:
        state.admin_tokens.setdefault(name, secrets.token_hex(16))
    service_tokens = {service: secrets.token_hex(16) for service in services}
    clusters = [Cluster(directory, state, name) for name in state.clusters]
    contexts = {c.name: Context(c.url, c.certificate, state.admin_tokens[c.name]) for c in clusters}
    for cluster in clusters:
        cluster.home.mkdir(mode=0o700, exist_ok=True)
        _write_identity(f"sandfleet local {cluster.name}", cluster.certificate, cluster.key)
        _write_identity(KUBELET_CLIENT, cluster.client_certificate, cluster.client_key)
        if not cluster.service_account_key.exists():
            write_private(cluster.service_account_key, pem_of(new_key()))
        lines = [f"{state.admin_tokens[cluster.name]},admin,admin,system:masters"]
        if cluster.name == HUB:
            lines += [f"{token},{account_user(name)},{name}" for name, token in service_tokens.items()]
        write_private(cluster.tokens, "\n".join(lines) + "\n")
        write_kubeconfig(cluster.kubeconfig, {cluster.name: contexts[cluster.name]})
    _write_identity(f"sandfleet local {SEARCH}", search_certificate(directory), search_key(directory))
    search_server = f"https://{search_address(state)}{SEARCH_PATH}"
    contexts[SEARCH] = Context(search_server, search_certificate(directory), state.admin_tokens[HUB])
    write_kubeconfig(directory / "kubeconfig", contexts)
    return service_tokens


def write_kubeconfig(path: Path, contexts: Mapping[str, Context]) -> None:
    """The first context is the current one."""
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": next(iter(contexts)),
        "clusters": [
            {"name": name, "cluster": {"server": c.server, "certificate-authority": str(c.certificate)}}
            for name, c in contexts.items()
        ],
        "users": [{"name": name, "user": {"token": c.token}} for name, c in contexts.items()],
        "contexts": [{"name": name, "context": {"cluster": name, "user": name}} for name in contexts],
    }
    write_private(path, yaml.safe_dump(config, sort_keys=False))


def _write_identity(common_name: str, certificate_file: Path, key_file: Path) -> None:
    if certificate_file.exists():
        return
    certificate, key = self_signed(common_name, ["kubernetes.default.svc"])
    write_private(key_file, key)
    write_private(certificate_file, certificate)

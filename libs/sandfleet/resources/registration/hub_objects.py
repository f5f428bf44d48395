"""What the hub keeps for a registered member: a PediaCluster, and the Secret that it refers to."""

import base64

import orjson

from sandfleet.kube import Json
from sandfleet.kube.resource import SECRETS
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.resources.registration.contexts import Endpoint
from sandfleet.resources.registration.owned import Owned

# On the PediaCluster: the UID of the member's namespace kube-system.
MEMBER_ID_ANNOTATION = "sandfleet.io/member-id"
# In the Secret of a member that was given a manifest, so that a repeat can print the same one.
RELAY_KEY = "relay.key"


def pedia_cluster(name: str) -> Owned:
    return Owned(name, PEDIA_CLUSTERS, "PediaCluster", "", name)


def credentials_secret(name: str, system_namespace: str) -> Owned:
    return Owned(name, SECRETS, "Secret", system_namespace, f"sandfleet-cluster-{name}")


def recorded_member_id(cluster: Json) -> str | None:
    return (cluster["metadata"].get("annotations") or {}).get(MEMBER_ID_ANNOTATION)


def owner_references(cluster: Json | None) -> list[Json] | None:
    if cluster is None:
        return None
    identity = {field: cluster["metadata"][field] for field in ("name", "uid")}
    return [{"apiVersion": cluster["apiVersion"], "kind": cluster["kind"], **identity}]


def secret_data(endpoint: Endpoint, token: bytes) -> dict[str, str | None]:
    """The keys are those of `authenticationFrom`. None removes one that an earlier registration used."""
    if not endpoint.server_name and not endpoint.proxy:
        return {"token": _encoded(token), "ca": _encoded(endpoint.ca), "kubeconfig": None}
    # A PediaCluster has no fields for these two.
    cluster = {
        "server": endpoint.server,
        "certificate-authority-data": _encoded(endpoint.ca),
        "insecure-skip-tls-verify": endpoint.insecure,
        "tls-server-name": endpoint.server_name,
        "proxy-url": endpoint.proxy,
    }
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "member",
        "contexts": [{"name": "member", "context": {"cluster": "member", "user": "member"}}],
        "clusters": [{"name": "member", "cluster": {key: value for key, value in cluster.items() if value}}],
        "users": [{"name": "member", "user": {"token": token.decode()}}],
    }
    return {"token": None, "ca": None, "kubeconfig": _encoded(orjson.dumps(kubeconfig))}


def relay_data(key: str | None) -> dict[str, str | None]:
    return {RELAY_KEY: _encoded(key.encode()) if key else None}


def connection_spec(endpoint: Endpoint, secret: Owned, data: dict[str, str | None]) -> Json:
    return {
        "apiserver": endpoint.server,
        "insecureSkipTLSVerify": endpoint.insecure or None,
        "authenticationFrom": {
            key: {"name": secret.name, "key": key} if value else None for key, value in data.items()
        },
    }


def _encoded(data: bytes | None) -> str | None:
    return base64.b64encode(data).decode() if data else None

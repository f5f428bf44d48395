"""How to reach a member, from its PediaCluster and the Secrets that this names."""

from dataclasses import replace

from sandfleet.kube import HUB, CredentialsError, Json, Kube
from sandfleet.kube.inline import Connection, decoded, read_kubeconfig
from sandfleet.kube.resource import SECRETS
from sandfleet.messages.labels import is_subdomain, quoted
from sandfleet.resources.names import MAX_CLUSTER_NAME_CHARS


def name_problem(name: str) -> str | None:
    if name == HUB:
        return f"no member may be named {HUB}, which is the cluster that holds the PediaClusters"
    if len(name) > MAX_CLUSTER_NAME_CHARS:
        return f"a cluster's name may have {MAX_CLUSTER_NAME_CHARS} characters at most"
    return None


def secret_names(spec: Json) -> set[str]:
    """Returns the names of the Secrets that a PediaCluster refers to."""
    named = (reference["name"] for reference in spec.get("authenticationFrom", {}).values() if reference)
    return set(filter(is_subdomain, named))


async def read_connection(hub: Kube, namespace: str, cluster: Json) -> tuple[Connection, str]:
    """`cluster` must come from the API server. Also returns a revision that moves whenever an input does."""
    spec, secrets = cluster["spec"], dict[str, Json]()

    async def value(inline_field: str, reference_field: str) -> bytes | None:
        reference = spec.get("authenticationFrom", {}).get(reference_field)
        if spec.get(inline_field) or not reference:
            return decoded(spec, inline_field)
        name, key = reference["name"], reference["key"]
        secret = secrets.get(name) or (
            await hub.get(SECRETS, namespace, name) if is_subdomain(name) else None
        )
        if secret is None:
            raise CredentialsError(f"namespace {namespace} has no Secret {quoted(name)}")
        secrets[name] = secret
        if not (found := decoded(secret.get("data", {}), key)):
            raise CredentialsError(f"Secret {name} has nothing under the key {quoted(key)}")
        return found

    if kubeconfig := await value("kubeconfig", "kubeconfig"):
        connection = read_kubeconfig(kubeconfig)
    elif spec.get("apiserver"):
        connection = Connection(
            server=spec["apiserver"].strip(),
            ca=await value("caData", "ca"),
            cert=await value("certData", "cert"),
            key=await value("keyData", "key"),
            token=await value("tokenData", "token"),
        )
    else:
        raise CredentialsError("give a kubeconfig, or spec.apiserver with a token or a client certificate")
    if spec.get("insecureSkipTLSVerify"):
        connection = replace(connection, insecure=True)
    versions = (secret["metadata"]["resourceVersion"] for secret in secrets.values())
    return connection, ".".join([str(cluster["metadata"]["generation"]), *versions])

"""The MutatingWebhookConfiguration: which requests the API server sends to the webhook service."""

from collections.abc import Sequence

from sandfleet.kube import Json, Kube, Resource
from sandfleet.kube.resource import PODS, WEBHOOK_CONFIGURATIONS
from sandfleet.resources import names
from sandfleet.resources.fleet.offloading import SCHEDULING_LABEL
from sandfleet.resources.sharding import sidecar
from sandfleet.resources.sharding.slices import PROXY_LABEL

NAME = "sandfleet"
OFFLOADING, PLACEMENT, SHARD_PROXY = "offloading", "placement", "shard-proxy"
# The service for whose sake the chart installs each webhook.
SERVES = {OFFLOADING: "reflector", PLACEMENT: "reflector", SHARD_PROXY: "sharder"}
TIMEOUT_SECONDS = 10

_NAME_LABEL = "kubernetes.io/metadata.name"
# Sandboxes, the canary and trials must not wait for the service, or its outage would hold up claims.
_NOT_OURS: list[Json] = [
    {"key": names.SANDBOX_ID_LABEL, "operator": "DoesNotExist"},
    {"key": names.MANAGED_BY_LABEL, "operator": "NotIn", "values": [names.MANAGER]},
]
_BY_A_USER = {"no-mirror-pod": "!('system:nodes' in request.userInfo.?groups.orValue([]))"}
_LACKS_PROXY = (
    "!(object.spec.?initContainers.orValue([]) + object.spec.?containers.orValue([]))"
    f".exists(each, each.?name.orValue('') == '{sidecar.NAME}')"
)
_IS_NEW_OR_TURNS_REMOTE = (
    "request.operation == 'CREATE' || object.?spec.?podOffloadingStrategy.orValue('') == 'Remote' "
    "&& oldObject.?spec.?podOffloadingStrategy.orValue('') != 'Remote'"
)


def webhooks(system_namespace: str, watched: Sequence[str] = ()) -> dict[str, Json]:
    """Each by the path at which it is served, and without its `clientConfig`."""
    system = [system_namespace, names.SYSTEM_NAMESPACE, "kube-system", "openshift"]
    namespaces: list[Json] = [{"key": _NAME_LABEL, "operator": "NotIn", "values": system}]
    if watched:
        namespaces.append({"key": _NAME_LABEL, "operator": "In", "values": list(watched)})

    def webhook(name: str, resource: Resource, conditions: dict[str, str], *operations: str) -> Json:
        conditions = {"no-system-namespace": "!request.namespace.matches('^(kube|openshift)-')"} | conditions
        rule = {
            "apiGroups": [resource.group],
            "apiVersions": [resource.version],
            "resources": [resource.plural],
            "operations": ["CREATE", *operations],
            "scope": "Namespaced",
        }
        return {
            "name": f"{name}.sandfleet.io",
            "admissionReviewVersions": ["v1"],
            "failurePolicy": "Fail",
            "sideEffects": "None",
            "timeoutSeconds": TIMEOUT_SECONDS,
            "rules": [rule],
            "namespaceSelector": {"matchExpressions": namespaces},
            "matchConditions": [{"name": key, "expression": text} for key, text in conditions.items()],
        }

    turns = {"new-or-turns-remote": _IS_NEW_OR_TURNS_REMOTE}
    return {
        OFFLOADING: webhook(OFFLOADING, names.OFFLOADINGS, turns, "UPDATE") | {"sideEffects": "NoneOnDryRun"},
        PLACEMENT: webhook(PLACEMENT, PODS, _BY_A_USER)
        | {
            "namespaceSelector": {"matchLabels": {SCHEDULING_LABEL: "true"}, "matchExpressions": namespaces},
            "objectSelector": {"matchExpressions": _NOT_OURS},
            "reinvocationPolicy": "IfNeeded",  # A later webhook may add a term that leads elsewhere.
        },
        SHARD_PROXY: webhook(SHARD_PROXY, PODS, _BY_A_USER | {"lacks-proxy": _LACKS_PROXY})
        | {"objectSelector": {"matchLabels": {PROXY_LABEL: "true"}, "matchExpressions": _NOT_OURS}},
    }


async def remove_configuration(kube: Kube) -> bool:
    """Deletes one that the service has made for itself, and says whether there was one. Helm's is Helm's."""
    found = await kube.get(WEBHOOK_CONFIGURATIONS, "", NAME)
    if not found or found["metadata"].get("labels", {}).get(names.MANAGED_BY_LABEL) != names.MANAGER:
        return False
    await kube.delete(WEBHOOK_CONFIGURATIONS, "", NAME, uid=found["metadata"]["uid"])
    return True

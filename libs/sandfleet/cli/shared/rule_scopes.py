"""Sorts RBAC rules into those for a ClusterRole and those for a Role."""

from sandfleet.kube import Json
from sandfleet.resources.installation.crds import definitions

# Leases have a namespace, but those of Nodes and of operators are in none that is watched.
CLUSTER_WIDE = {
    *("namespaces", "nodes", "persistentvolumes", "storageclasses", "customresourcedefinitions", "leases"),
    *("tokenreviews", "subjectaccessreviews", "clusterroles", "servicecidrs"),
    *("mutatingwebhookconfigurations", "certificatesigningrequests"),
    *("resources", "collectionresources"),  # Those of search.
    *(crd["spec"]["names"]["plural"] for crd in definitions() if crd["spec"]["scope"] == "Cluster"),
}


def by_scope(rules: list[Json]) -> Json:
    def is_cluster_wide(rule: Json) -> bool:
        plural = rule["resources"][0].partition("/")[0]
        # The API server's and the resolver's addresses, and the client authority, are in system namespaces.
        return plural in CLUSTER_WIDE or (
            plural in ("endpointslices", "services", "configmaps") and "resourceNames" in rule
        )

    return {
        "cluster": [rule for rule in rules if is_cluster_wide(rule)],
        "namespaced": [rule for rule in rules if not is_cluster_wide(rule)],
    }

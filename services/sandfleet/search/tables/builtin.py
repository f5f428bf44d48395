"""Which of Kubernetes' own resources have which columns."""

from sandfleet.search.tables import events, network, nodes, pods, storage, workloads
from sandfleet.search.tables.column import AGE, NAME, UNKNOWN, Column, size, text

# By group and plural.
COLUMNS: dict[tuple[str, str], tuple[Column, ...]] = {
    ("", "configmaps"): (NAME, size("Data", "data", "binaryData"), AGE),
    ("", "events"): events.EVENT,
    ("", "namespaces"): (NAME, text("Status", "status.phase"), AGE),
    ("", "nodes"): nodes.NODE,
    ("", "persistentvolumeclaims"): storage.VOLUME_CLAIM,
    ("", "persistentvolumes"): storage.VOLUME,
    ("", "pods"): pods.POD,
    # The inventory never sees a Secret's data, not even its keys.
    ("", "secrets"): (NAME, text("Type", "type"), Column("Data", lambda *_: UNKNOWN), AGE),
    ("", "serviceaccounts"): (NAME, size("Secrets", "secrets"), AGE),
    ("", "services"): network.SERVICE,
    ("apps", "daemonsets"): workloads.DAEMON_SET,
    ("apps", "deployments"): workloads.DEPLOYMENT,
    ("apps", "replicasets"): workloads.REPLICA_SET,
    ("apps", "statefulsets"): workloads.STATEFUL_SET,
    ("batch", "cronjobs"): workloads.CRON_JOB,
    ("batch", "jobs"): workloads.JOB,
    ("coordination.k8s.io", "leases"): (NAME, text("Holder", "spec.holderIdentity"), AGE),
    ("events.k8s.io", "events"): events.EVENT,
    ("networking.k8s.io", "ingresses"): network.INGRESS,
    ("storage.k8s.io", "storageclasses"): storage.STORAGE_CLASS,
}

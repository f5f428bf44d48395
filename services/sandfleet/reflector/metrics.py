"""What is counted for each namespace. Its series go when it is no longer reflected."""

from prometheus_client import Counter, Histogram

_PLACE = ["cluster", "namespace", "kind"]
ITEMS = Counter("sandfleet_reflection_items", "Keys handled, by outcome.", [*_PLACE, "outcome"])
ERRORS = Counter("sandfleet_reflection_errors", "Keys that failed, for now or for good.", _PLACE)
LAG = Histogram(
    "sandfleet_reflection_lag_seconds",
    "From when the reflector hears of a change until it has dealt with it.",
    ["cluster", "kind"],
    buckets=(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 15, 60, 300),
)


def forget_namespace(cluster: str, namespace: str) -> None:
    for metric in (ITEMS, ERRORS):
        metric.remove_by_labels({"cluster": cluster, "namespace": namespace})


def forget_cluster(cluster: str) -> None:
    LAG.remove_by_labels({"cluster": cluster})

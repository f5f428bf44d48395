from prometheus_client import Counter, Histogram

WRITES = Counter("sandfleet_inventory_writes", "Changes stored.", ["cluster", "resource", "type"])
FAILURES = Counter("sandfleet_inventory_failures", "Times that the database failed a resource.", ["cluster"])
COMMIT = Histogram(
    "sandfleet_inventory_commit_seconds",
    "Storing one batch.",
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10),
)

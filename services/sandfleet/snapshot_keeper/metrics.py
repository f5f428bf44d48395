from prometheus_client import Counter, Gauge, Histogram

TRANSFERS = Counter("sandfleet_snapshot_transfers", "Saves and restores, by outcome.", ["kind", "result"])
DURATION = Histogram(
    "sandfleet_snapshot_transfer_seconds",
    "How long a successful save or restore takes.",
    ["kind"],
    buckets=(0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000, 3600),
)
STORE_FAULTS = Counter("sandfleet_snapshot_store_faults", "Failed calls to the store, and damaged snapshots.")
STORED_BYTES = Gauge("sandfleet_snapshot_stored_bytes", "The total size of the snapshots.")
UNKNOWN = Gauge("sandfleet_snapshots_unknown", "Complete snapshots of this hub that no Checkpoint names.")
UPLOAD_BYTES = Gauge("sandfleet_upload_stored_bytes", "The total size of the uploads for template builds.")

from prometheus_client import Counter, Gauge, Histogram

BUILDS = Counter("sandfleet_template_builds", "Builds that have ended, by how.", ["outcome"])
STEPS = Counter("sandfleet_template_build_steps", "Steps that were run, or found in the cache.", ["source"])
RUNS = Gauge("sandfleet_template_build_runs", "Distinct builds that run, or wait for their turn.", ["state"])
DURATION = Histogram(
    "sandfleet_template_build_duration_seconds",
    "How long builds ran, from their turn.",
    buckets=(1, 5, 15, 60, 180, 600, 1800, 3600),
)

from prometheus_client import Counter, Gauge, Histogram

REQUESTS = Counter("sandfleet_search_requests", "Requests, by what they asked for.", ["verb", "status"])
SECONDS = Histogram(
    "sandfleet_search_request_seconds",
    "From a request's arrival until its reply is ready.",
    ["verb"],
    buckets=(0.001, 0.0025, 0.005, 0.01, 0.025, 0.1, 0.25, 1, 2.5, 10, 30),
)
OPEN_QUERIES = Gauge("sandfleet_search_open_queries", "Gets, lists and collection queries in progress.")
OPEN_WATCHES = Gauge("sandfleet_search_open_watches", "Watches in progress.")
ENDED_WATCHES = Counter("sandfleet_search_ended_watches", "Watches that have ended, by why.", ["reason"])
LOG_READS = Counter("sandfleet_search_log_reads", "Reads of the inventory's change log.")

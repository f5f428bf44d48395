from prometheus_client import Counter, Gauge

_PREFIX = "sandfleet_connector_server"

LINKS = Gauge(f"{_PREFIX}_links", "A member's links to this replica.", ["cluster"])
OPEN_STREAMS = Gauge(f"{_PREFIX}_open_streams", "Connections into a member.", ["cluster"])
STREAMS = Counter(f"{_PREFIX}_streams", "Connections that callers have asked for.", ["cluster", "outcome"])
BYTES = Counter(f"{_PREFIX}_bytes", "Bytes that links have carried.", ["cluster", "direction"])
DRAINING = Gauge(f"{_PREFIX}_draining", "1 while the replica stops, and waits for its last streams.")
REFUSED = Counter(f"{_PREFIX}_refused", "Connections that were turned away at either port.", ["reason"])

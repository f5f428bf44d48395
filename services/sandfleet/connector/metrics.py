from prometheus_client import Counter, Gauge

LINKS = Gauge("sandfleet_connector_links", "Links to the hub that are ready.")
OPEN_STREAMS = Gauge("sandfleet_connector_open_streams", "Connections that the connector carries.")
STREAMS = Counter("sandfleet_connector_streams", "Connections that the hub has asked for.", ["outcome"])
FAILED_DIALS = Counter("sandfleet_connector_failed_dials", "Attempts at a link that have failed.")

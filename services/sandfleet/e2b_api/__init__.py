"""E2B's HTTP API, over our NATS client."""

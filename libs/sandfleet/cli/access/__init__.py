"""The commands that manage tenants, API keys, signing keys and NATS credentials."""

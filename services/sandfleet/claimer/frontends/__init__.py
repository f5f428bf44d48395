"""The ways in: NATS requests, the claim queue, SandboxClaim objects and Prometheus scrapes."""

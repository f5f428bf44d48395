"""The local stack: real Kubernetes, NATS and every service as loopback processes."""

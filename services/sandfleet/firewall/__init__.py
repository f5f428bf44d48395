"""The sidecar that enforces a sandbox's network rules. It knows neither NATS nor Kubernetes."""

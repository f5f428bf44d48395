"""The Kubernetes kinds that Sandfleet defines, and what their fields mean."""

"""The stack's one stand-in: a Kubernetes node that runs pods as local processes, or only says so."""

"""A service's own copies of Kubernetes resources, fed by the watcher."""

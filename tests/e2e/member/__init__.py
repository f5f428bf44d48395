"""A second cluster, in namespaces inside the hub's. It has the hub's own addresses, and is behind NAT."""

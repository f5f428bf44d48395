"""The commands that register member clusters and offload namespaces to them."""

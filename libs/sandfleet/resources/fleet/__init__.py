"""Member clusters and offloaded namespaces as the services read them."""

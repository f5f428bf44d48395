"""The admission webhooks: Pods of offloaded namespaces, and of operators that ask for the shard-proxy."""

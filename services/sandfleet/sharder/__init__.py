"""Rolls ShardingConfigs out to their replicas, so that no namespace ever has two owners."""

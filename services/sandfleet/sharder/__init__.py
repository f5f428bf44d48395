"""Rolls ShardingConfigs out to their members, so that no namespace ever has two owners."""

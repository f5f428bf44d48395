"""Sizes each pool that has a PoolAutoscaler."""

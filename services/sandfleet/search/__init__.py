"""Serves the inventory to kubectl."""

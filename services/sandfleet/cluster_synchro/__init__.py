"""Follows each PediaCluster, and keeps the inventory equal to its member."""

"""Saves snapshots from agents into the store, restores them, and removes them."""

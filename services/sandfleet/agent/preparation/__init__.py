"""Prepares a sandbox as its pool says: its default user, and its start and ready commands."""

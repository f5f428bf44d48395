"""Runs in a member, dials the hub, and carries the hub's traffic to its sandboxes and its API server."""

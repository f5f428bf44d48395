"""Carries HTTP and WebSocket traffic to sandboxes."""

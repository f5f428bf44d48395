"""Gives each Sandbox its Pod and reports the Pod's state."""

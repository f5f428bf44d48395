"""Keeps owners' templates, and builds them in sandboxes."""

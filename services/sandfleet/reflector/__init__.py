"""Mirrors namespaces into member clusters, runs their pods there, and brings status and events back."""

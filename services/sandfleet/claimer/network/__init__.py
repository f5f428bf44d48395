"""Keeps each sandbox's firewall configured, and reports what it denies (G14)."""

"""Keeps each SandboxSet full and current."""

"""Connections to member clusters."""

"""Pods that run in a member, and the ServiceAccount tokens that those pods get."""

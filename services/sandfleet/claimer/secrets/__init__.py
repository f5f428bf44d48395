"""Owners' secrets: their verbs, their storage, and the headers that they fill."""

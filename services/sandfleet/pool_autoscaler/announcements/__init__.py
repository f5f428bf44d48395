"""Warms sandboxes for announced demand, by setting floors under the sizes of pools."""

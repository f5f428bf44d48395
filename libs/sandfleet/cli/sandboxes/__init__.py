"""The commands that claim, use and release sandboxes."""

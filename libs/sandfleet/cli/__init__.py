"""The `sandfleet` command."""

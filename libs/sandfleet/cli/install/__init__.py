"""The commands that install Sandfleet and run its services."""

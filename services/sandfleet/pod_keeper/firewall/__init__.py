"""The firewall of a Pod: its sidecar, its boundary and its faults."""

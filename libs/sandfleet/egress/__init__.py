"""What the firewall sidecar shares with the services that make and configure it."""

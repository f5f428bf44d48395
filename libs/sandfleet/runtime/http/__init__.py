"""What the services that serve or relay HTTP share."""

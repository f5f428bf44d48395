"""Runtime init and volume mounts, for sandboxes that run the agent."""

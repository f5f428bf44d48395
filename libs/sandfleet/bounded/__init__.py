"""Work whose cost must not be up to whoever made the input. The agent uses it too, so it stays light."""

"""Where a claim's sandbox comes from: the interface, warm stock and a new sandbox."""

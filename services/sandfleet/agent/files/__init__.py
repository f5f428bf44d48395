"""Files: their entries, transfers and changes."""

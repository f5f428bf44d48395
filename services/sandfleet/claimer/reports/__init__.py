"""What became of each claim of a batch: the facts, who notes them, and the verdicts."""

"""The second half of the claimer: all that happens to a sandbox after it was handed out."""

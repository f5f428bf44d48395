"""The first half of the claimer: from a submitted claim to a sandbox that is handed out."""

"""The decisions, with no I/O and no clock of their own."""

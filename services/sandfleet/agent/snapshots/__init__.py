"""Saves what changed in the sandbox's files, and restores it. All but `handlers` runs in a child process."""

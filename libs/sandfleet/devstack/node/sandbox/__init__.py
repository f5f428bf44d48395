"""What makes a sandbox's Pod a machine of its own: a user, a writable root, a Python and a network."""

"""Templates and their builds, as the services see them."""

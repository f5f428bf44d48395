"""Templates: the calls, and how a Dockerfile and its folder become a build's steps and uploads."""

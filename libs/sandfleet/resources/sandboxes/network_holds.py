"""The reasons of a Ready condition for which a sandbox is held back, since nothing is shown to confine it."""

NETWORK_CHECK_PENDING = "NetworkCheckPending"  # The canary has yet to finish.
NETWORK_UNCONFINED = "NetworkUnconfined"  # There is no NetworkPolicy, or the canary got past it.
NETWORK_UNVERIFIED = "NetworkUnverified"  # The canary keeps failing to run.

# Only an administrator can end these, so no claim waits for that.
NETWORK_REFUSALS = (NETWORK_UNCONFINED, NETWORK_UNVERIFIED)
NETWORK_HOLDS = (NETWORK_CHECK_PENDING, *NETWORK_REFUSALS)

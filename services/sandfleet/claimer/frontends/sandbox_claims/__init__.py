"""SandboxClaim objects, served as one claim for each replica."""

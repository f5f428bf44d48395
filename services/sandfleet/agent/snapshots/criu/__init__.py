"""Saves the agent and all its processes with CRIU, and restores them in another Pod.

CRIU cannot dump the process that runs it, nor process 1. So in a pool with `agent.criu`, process 1 is the
`supervisor`, and the agent runs in a `tree` below it. `processes` is the agent's side, and `channel` joins
the two.
"""

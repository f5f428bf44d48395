"""The reconcile loop, its queues and its retries."""

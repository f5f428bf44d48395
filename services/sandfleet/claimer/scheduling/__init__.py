"""Queues and limits in this replica's memory, which decide whose turn it is."""

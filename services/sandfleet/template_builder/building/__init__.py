"""Runs builds: their steps, their cache and their logs."""

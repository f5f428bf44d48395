"""Runs in a sandbox and serves its commands, files and code. `sandfleet.envd` describes the wire."""

"""Carries bytes between the gateway and the sandbox's other ports, loopback included."""

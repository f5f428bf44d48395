"""Turns Kubernetes lists and watches into NATS subjects."""

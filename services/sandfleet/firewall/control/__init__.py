"""The control port, whose routes are in `egress.wire`."""

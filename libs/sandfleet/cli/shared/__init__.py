"""What all commands share: flags, output, and connections to NATS and the hub."""

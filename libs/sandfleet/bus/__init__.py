"""NATS and JetStream, with their traps handled once."""

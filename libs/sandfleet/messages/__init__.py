"""What travels on NATS: subjects, bodies and their validation."""

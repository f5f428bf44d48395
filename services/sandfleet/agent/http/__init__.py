"""What all handlers share: errors, request bodies and the Connect protocol."""

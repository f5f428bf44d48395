"""What the reflector knows of the hub and the members, and what it has already reported."""

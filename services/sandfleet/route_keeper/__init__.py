"""Turns Sandboxes into routes and repairs the route table."""

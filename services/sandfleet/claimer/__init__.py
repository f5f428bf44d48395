"""Hands out sandboxes and answers every later request about them."""

"""Sandboxes, pools and templates as the services read them."""

"""The proxy for ports 80 and 443. It matches domains, and sets headers on HTTPS requests."""

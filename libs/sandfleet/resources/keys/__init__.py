"""Keys, tokens and Secrets, and who may read them."""

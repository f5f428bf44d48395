"""The audit events of sandboxes, secrets, policies and keys, and how lost ones are made again."""

"""What this replica knows of records, sandboxes, pools, owners and clusters, and how it writes them."""

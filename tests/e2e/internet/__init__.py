"""An internet of our own, in a network namespace behind the node. Like the node's, it has no way out."""

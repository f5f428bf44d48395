"""What several services tell each other about claimed sandboxes."""

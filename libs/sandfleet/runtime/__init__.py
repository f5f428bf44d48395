"""What every service stands on: settings, health, caches, leadership and the reconcile loop."""

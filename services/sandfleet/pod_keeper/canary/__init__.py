"""The canary: two Pods that show whether a namespace's NetworkPolicy is enforced."""

# Two sandboxes from the pool in python-pool.yaml.
apiVersion: agents.kruise.io/v1alpha1
kind: SandboxClaim
metadata:
  name: pair
  namespace: default
spec:
  templateName: python
  replicas: 2
  claimTimeout: 1m
  ttlAfterCompleted: 10m
  labels: {team: research}

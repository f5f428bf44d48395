# A pool whose pause keeps the processes and frees the Pod. It needs a cluster with user namespaces, and a
# namespace at the privileged Pod Security level. See docs/how-to/pause-with-criu.md.
apiVersion: agents.kruise.io/v1alpha1
kind: SandboxSet
metadata:
  name: criu
  namespace: default
spec:
  replicas: 1
  agent: {criu: true}
  claimDefaults: {createOnNoStock: true}
  template:
    spec:
      hostUsers: false  # The capabilities count only within the Pod's own user namespace.
      enableServiceLinks: false
      securityContext:
        runAsUser: 0
        runAsGroup: 0
        seccompProfile: {type: Unconfined}  # CRIU cannot dump a process that has a filter.
      containers:
        - name: main
          image: registry.example.com/sandfleet/sandfleet-criu:0.1.0
          securityContext:
            capabilities:
              drop: [NET_RAW]
              add: [SYS_ADMIN, SYS_PTRACE, SYS_RESOURCE, SYS_TIME]
          resources:
            # The disk also holds the memory while it is saved or restored.
            limits: {cpu: "2", memory: 2Gi, ephemeral-storage: 12Gi}
            requests: {cpu: 50m, memory: 256Mi, ephemeral-storage: 1Gi}
          readinessProbe:
            httpGet: {port: 49983, path: /health}
            periodSeconds: 2
            timeoutSeconds: 20  # The agent stands still during a dump.

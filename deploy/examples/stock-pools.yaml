# E2B's two default templates, with sudo and user="root". They need a cluster with user namespaces, and a
# namespace that admits the firewall. See docs/how-to/install-with-helm.md.
apiVersion: agents.kruise.io/v1alpha1
kind: SandboxSet
metadata:
  name: base
  namespace: default
spec:
  replicas: 2
  agent: {}
  firewall: {}
  claimDefaults: {createOnNoStock: true}
  volumeClaimTemplates:
    - metadata: {name: home}
      spec: {resources: {requests: {storage: 5Gi}}}
  template:
    spec:
      hostUsers: false  # Root in the sandbox is nobody on the node.
      enableServiceLinks: false
      securityContext:
        runAsUser: 0  # The agent. Commands run as `user` unless they ask for root.
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: registry.example.com/sandfleet/sandfleet-sandbox:0.1.0
          securityContext:
            capabilities: {drop: [NET_RAW]}
          resources:
            limits: {cpu: "2", memory: 1Gi, ephemeral-storage: 10Gi}
            requests: {cpu: 50m, memory: 128Mi, ephemeral-storage: 1Gi}
          volumeMounts: [{name: home, mountPath: /home/user}]
          readinessProbe:
            httpGet: {port: 49983, path: /health}
            periodSeconds: 2
            timeoutSeconds: 5
---
apiVersion: agents.kruise.io/v1alpha1
kind: SandboxSet
metadata:
  name: code-interpreter-v1
  namespace: default
spec:
  replicas: 1
  agent: {}
  firewall: {}
  claimDefaults: {createOnNoStock: true}
  volumeClaimTemplates:
    - metadata: {name: home}
      spec: {resources: {requests: {storage: 5Gi}}}
  template:
    spec:
      hostUsers: false
      enableServiceLinks: false
      securityContext:
        runAsUser: 0
        runAsGroup: 0
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: registry.example.com/sandfleet/sandfleet-interpreter:0.1.0
          securityContext:
            capabilities: {drop: [NET_RAW]}
          resources:
            limits: {cpu: "2", memory: 2Gi, ephemeral-storage: 10Gi}
            requests: {cpu: 50m, memory: 256Mi, ephemeral-storage: 1Gi}
          volumeMounts: [{name: home, mountPath: /home/user}]
          readinessProbe:
            httpGet: {port: 49983, path: /health}
            periodSeconds: 2
            timeoutSeconds: 5

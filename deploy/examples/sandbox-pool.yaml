# E2B's default template, on the image of deploy/sandbox.Dockerfile. It meets the restricted Pod Security level,
# and so has no sudo. stock-pools.yaml has.
apiVersion: agents.kruise.io/v1alpha1
kind: SandboxSet
metadata:
  name: base
  namespace: default
spec:
  replicas: 2
  agent: {}
  volumeClaimTemplates:
    - metadata: {name: home}
      spec: {resources: {requests: {storage: 1Gi}}}
  template:
    spec:
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000  # Or a new volume is root's alone.
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: main
          image: registry.example.com/sandfleet/sandfleet-sandbox:0.1.0
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            limits: {cpu: "2", memory: 1Gi}
            requests: {cpu: 50m, memory: 128Mi}
          volumeMounts: [{name: home, mountPath: /home/user}]
          readinessProbe:
            httpGet: {port: 49983, path: /health}
            periodSeconds: 2
            timeoutSeconds: 5

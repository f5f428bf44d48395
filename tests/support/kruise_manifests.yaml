# Every spec field of OpenKruise Agents' four kinds that Sandfleet supports.
apiVersion: agents.kruise.io/v1alpha1
kind: SandboxTemplate
metadata: {name: worker}
spec:
  persistentContents: []
  template:
    metadata:
      labels: {app: worker}
    spec:
      containers:
        - name: main
          image: example:1
          volumeMounts: [{name: work, mountPath: /work}]
  volumeClaimTemplates:
    - metadata: {name: work}
      spec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 1Gi}}
---
apiVersion: agents.kruise.io/v1alpha1
kind: SandboxSet
metadata: {name: workers}
spec:
  replicas: 2
  templateRef: {apiVersion: agents.kruise.io/v1alpha1, kind: SandboxTemplate, name: worker}
  scaleStrategy: {maxUnavailable: 50%}
  updateStrategy: {maxUnavailable: 1}
---
apiVersion: agents.kruise.io/v1alpha1
kind: SandboxSet
metadata: {name: inline}
spec:
  replicas: 1
  pauseStrategy: {type: Stop}
  template:
    spec:
      containers: [{name: main, image: "example:1"}]
---
apiVersion: agents.kruise.io/v1alpha1
kind: Sandbox
metadata: {name: single}
spec:
  paused: false
  pauseTime: "2099-01-01T00:00:00Z"
  shutdownTime: "2099-01-02T00:00:00Z"
  template:
    spec:
      containers: [{name: main, image: "example:1"}]
---
apiVersion: agents.kruise.io/v1alpha1
kind: SandboxClaim
metadata: {name: pair}
spec:
  templateName: workers
  replicas: 2
  claimTimeout: 1m30s
  waitReadyTimeout: 45s
  ttlAfterCompleted: 5m
  createOnNoStock: true
  reserveFailedSandbox: false
  skipInitRuntime: true
  labels: {team: research}
  annotations: {note: from kubectl}
  inplaceUpdate: {image: "example:1"}
---
# Its pool has no agent, so it is refused.
apiVersion: agents.kruise.io/v1alpha1
kind: SandboxClaim
metadata: {name: agent}
spec:
  templateName: workers
  envVars: {MODE: fast}
  runtimes: [{name: agent-runtime}]
  inplaceUpdate: {timeout: 15s}
  dynamicVolumesMount:
    - {pvName: shared, mountPath: /shared, subPath: "", readOnly: true}

# Every spec field of OpenKruise Agents' four kinds.
apiVersion: agents.kruise.io/v1alpha1
kind: SandboxTemplate
metadata: {name: worker}
spec:
  persistentContents: [ip, memory, filesystem]
  runtimes: [{name: csi}, {name: agent-runtime}]
  pauseStrategy: {type: Hibernate}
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
  runtimes: [{name: traffic-proxy}]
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
  persistentContents: [filesystem]
  upgradePolicy: {type: Recreate}
  lifecycle:
    preUpgrade: {exec: {command: [sync]}, timeoutSeconds: 60}
    postUpgrade: {exec: {command: [sync]}}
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
  shutdownTime: "2099-01-01T00:00:00Z"
  createOnNoStock: true
  reserveFailedSandbox: false
  skipInitRuntime: true
  labels: {team: research}
  annotations: {note: from kubectl}
  envVars: {MODE: fast}
  runtimes: [{name: csi}]
  inplaceUpdate:
    image: example:1
    timeout: 15s
    resources: {requests: {cpu: 500m}, limits: {cpu: "1"}}
  dynamicVolumesMount:
    - {pvName: shared, mountPath: /shared, subPath: a, readOnly: true, mountID: one, attributes: {a: b}}

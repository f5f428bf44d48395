# See docs/how-to/install-with-helm.md. No image is published: build them, and push them to your registry.
image:
  registry: ""
  repository: sandfleet
  tag: ""  # By default the chart's appVersion.
  pullPolicy: IfNotPresent
# It runs the firewall, and the agent is injected from it. It is in `image.registry` too.
sandboxImage:
  repository: sandfleet-sandbox
  tag: ""  # By default image.tag.
# Names of Secrets in the release's namespace.
imagePullSecrets: []
# Leaves each pod's user and group to the cluster. On OpenShift that happens without it.
assignedUserIds: false

# With any, the services watch and have rights in these and the release's namespace alone. They must exist.
watchedNamespaces: []

# What each service has unless it says otherwise.
defaults:
  enabled: true
  replicas: 1
  imageTag: ""  # Upgrades one service by itself.
  # Flags of docs/reference/settings.md, without the dashes in front, such as log-level: debug.
  settings: {}
  env: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 1Gi}
  maxUnavailable: 1  # In a drain.
  extraRules: []  # Of RBAC, for all namespaces.
  serviceType: ClusterIP  # For the gateway, e2b-api, console, search, and the connector-server's sandfleet-connectors.
  serviceAnnotations: {}  # For a cloud's load balancer.
  nodePort: 0  # By default Kubernetes picks one.
  shardingConfig: ""  # For claimer, pool-scaler, pod-keeper, route-keeper and reflector.
  shardingNames: []  # For watcher and cluster-synchro: one more StatefulSet each.
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""

services:
  watcher: {}  # Its settings event-hours and event-megabytes say how long events are kept.
  pool-scaler: {}
  pool-autoscaler: {}
  pod-keeper:
    settings:
      network-policy: true
      # Clusters, such as hub, whose sandboxes are handed out although nothing may confine their network.
      open-clusters: []
  route-keeper: {}
  claimer: {replicas: 2}  # Its settings audit-hours and audit-megabytes do so for audit events.
  gateway: {replicas: 2}
  e2b-api: {}
  console: {}  # Reached only by port-forward, unless you expose it. See docs/how-to/use-the-console.md.
  snapshot-keeper: {}  # Deployed only if `snapshots` gives it a store. With a volume, it has one replica.
  template-builder: {}  # Builds with steps need the snapshot keeper.
  # For a fleet.
  cluster-synchro: {enabled: false}
  # For members that the hub cannot dial. See docs/how-to/connect-a-member.md.
  connector-server: {enabled: false, replicas: 2, serviceType: LoadBalancer}
  search: {enabled: false}
  reflector: {enabled: false}
  kubelet-api: {}  # Deployed only with the reflector.
  sharder: {enabled: false}
  webhook: {replicas: 2, serviceType: ClusterIP}  # Deployed only with the reflector or the sharder.

# The gateway at the domain and at *.domain, and the E2B API at api.domain.
ingress:
  enabled: false
  domain: ""
  className: ""
  annotations: {}
  tlsSecret: ""  # For the domain and *.domain.

nats:
  # Servers of your own, such as tls://nats.example.com:4222. Without any, one server is bundled.
  urls: []
  # password: the generated users, which `sandfleet nats-config` prints for your servers.
  # credentials: <service>.creds in credentialsSecret.
  # none: no user, or the client certificate's.
  auth: password
  credentialsSecret: ""
  tls:
    caSecret: ""  # Its ca.crt is what the services trust.
    clientSecret: ""  # Its tls.crt and tls.key are the services' client certificate.
    # The bundled server's tls.crt, tls.key and ca.crt, for sandfleet-nats.<namespace>.svc. By default self-signed.
    serverSecret: ""
    # Whether the bundled server also admits clients without TLS. Unset, only if the one that runs now does.
    allowPlainText: null
  streamReplicas: 1
  # The rest is for the bundled server. Its image needs nats-server, sh, cat and sleep.
  image: nats:2.15.1-alpine
  storage: {persistent: true, size: 10Gi, className: ""}
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 2Gi}

# The inventory, for cluster-synchro and search.
postgresql:
  # A Secret whose key `url` is postgresql://USER:PASSWORD@HOST/NAME. Without one, a server is bundled.
  urlSecret: ""
  image: postgres:17
  storage: {persistent: true, size: 10Gi, className: ""}
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 2Gi}

# Where snapshots and the files of paused sandboxes are stored. See docs/how-to/store-snapshots.md.
snapshots:
  # s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or az://CONTAINER/PREFIX. Without one, they go to a volume.
  url: ""
  # A Secret whose keys become the snapshot keeper's variables, such as AWS_ACCESS_KEY_ID.
  credentialsSecret: ""
  serviceAccountAnnotations: {}  # For a cloud's workload identity.
  # Helm never deletes this volume. Without a className or an existingClaim, it needs a default StorageClass.
  storage: {size: 50Gi, className: "", existingClaim: ""}

# Its tls.crt and tls.key serve search. The default is self-signed.
searchTlsSecret: sandfleet-search-tls
# Its ca.crt signed the API server's kubelet client certificate. By default the hub's client authority did.
kubeletClientCaSecret: ""

monitoring:
  podMonitor: false  # These two need the Prometheus Operator.
  alerts: false
  dashboard: false  # A ConfigMap, which Grafana's sidecar loads.
  labels: {}

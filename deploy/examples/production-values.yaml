# Values for the chart: every service, with NATS and PostgreSQL of your own.
image: {registry: registry.example.com/sandfleet}
imagePullSecrets: [registry]

defaults: {replicas: 2}
services:
  pool-scaler: {replicas: 6, shardingConfig: sandfleet}
  watcher: {shardingNames: [east]}
  cluster-synchro: {enabled: true, shardingNames: [east]}
  connector-server: {enabled: true, replicas: 2}
  search: {enabled: true}
  sharder: {enabled: true}
  reflector:
    enabled: true
    settings: {hub-address: "hub.example.com:6443"}
  claimer:
    replicas: 3
    settings: {default-namespaces: "-"}  # Only the owners that you name.
  pod-keeper:
    settings: {hub-ranges: [10.244.0.0/16]}

ingress: {enabled: true, domain: sandboxes.example.com, className: traefik, tlsSecret: sandboxes-tls}

nats:
  urls: [tls://nats-0.example.com:4222, tls://nats-1.example.com:4222, tls://nats-2.example.com:4222]
  tls: {caSecret: nats-ca}
  streamReplicas: 3
postgresql: {urlSecret: inventory}
snapshots: {url: "s3://example-snapshots/sandfleet", credentialsSecret: snapshot-store}

monitoring: {podMonitor: true, alerts: true, dashboard: true}

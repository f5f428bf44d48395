# NATS, PostgreSQL and one container for each service, against a cluster of your own. See docs/how-to/run-with-compose.md.
#
#   kubectl config view --minify --flatten > ~/sandfleet.kubeconfig
#   export KUBECONFIG_FILE=~/sandfleet.kubeconfig RUN_AS="$(id -u):$(id -g)"
#   export SANDFLEET_SIGNING_KEYS="k1:$(openssl rand -hex 32)"   # keep it: claimed sandboxes depend on it
#   export SANDFLEET_AGENT_IMAGE=registry.example.com/sandfleet/sandfleet-sandbox:0.1.0
#   docker build -f deploy/sandbox.Dockerfile -t $SANDFLEET_AGENT_IMAGE . && docker push $SANDFLEET_AGENT_IMAGE
#   docker compose up --build
#
# Without a cluster, add deploy/compose-k3s.yml.
# The containers must be able to reach the kubeconfig's server, and the gateway, the claimer and the
# snapshot keeper the pods' IPs.
# This NATS has no users, so its port is published on loopback only.
name: sandfleet

x-environment: &environment
  SANDFLEET_NATS_URL: nats://nats:4222
  SANDFLEET_HEALTH_ADDRESS: 0.0.0.0:9090
  SANDFLEET_CONNECTOR_SERVER: connector-server:8133
  # Passed on if they are set.
  OTEL_EXPORTER_OTLP_ENDPOINT:
  OTEL_EXPORTER_OTLP_HEADERS:
  OTEL_TRACES_SAMPLER:
  OTEL_TRACES_SAMPLER_ARG:

x-kube-environment: &kube-environment
  <<: *environment
  KUBECONFIG: /etc/sandfleet/kubeconfig

x-signing-keys: &signing-keys
  SANDFLEET_SIGNING_KEYS: ${SANDFLEET_SIGNING_KEYS:?set it to k1:<64 random hex digits>}

# The database has no published port, so its password guards only against other containers.
x-database: &database
  SANDFLEET_DATABASE_URL: postgresql://sandfleet:${POSTGRES_PASSWORD:-sandfleet}@postgres/inventory

x-container: &container
  image: ${SANDFLEET_IMAGE:-sandfleet}
  pull_policy: never  # It is built here, and a registry's image of that name would be a stranger's.
  # A kubeconfig is usually readable by its owner alone.
  user: ${RUN_AS:-65532:65532}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-kubeconfig: &kubeconfig
  type: bind
  source: ${KUBECONFIG_FILE:-${HOME}/.kube/config}
  target: /etc/sandfleet/kubeconfig
  read_only: true

x-service: &service
  <<: *container
  restart: unless-stopped
  environment: *kube-environment
  volumes: [*kubeconfig]
  depends_on:
    nats: {condition: service_healthy}
    install: {condition: service_completed_successfully}
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9090/readyz', timeout=2)"]
    interval: 10s
    timeout: 5s
    start_period: 30s

services:
  nats:
    image: ${NATS_IMAGE:-nats:2.15.1-alpine}
    # The streams hold claims' variables and tokens, so they are encrypted, with a key in a volume of its own.
    entrypoint: [sh, -ec]
    command:
      - |
        [ -s /key/store ] || (umask 077 && head -c 32 /dev/urandom | sha256sum | cut -c 1-64 > /key/store)
        export STORE_KEY="k$$(cat /key/store)"
        exec nats-server --config /etc/nats/sandfleet.conf
    restart: unless-stopped
    configs:
      - {source: nats, target: /etc/nats/sandfleet.conf}
    volumes: ["nats:/data", "nats-key:/key"]
    ports: ["127.0.0.1:4222:4222"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 2s
      retries: 30

  postgres:
    image: ${POSTGRES_IMAGE:-postgres:17}
    restart: unless-stopped
    environment:
      POSTGRES_USER: sandfleet
      POSTGRES_DB: inventory
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:-sandfleet}
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, sandfleet, --dbname, inventory]
      interval: 2s
      retries: 30

  install:
    <<: *container
    build:
      context: .
      dockerfile: deploy/Dockerfile
    command: [install]
    environment: *kube-environment
    volumes: [*kubeconfig]

  watcher:
    <<: *service
    command: [run, watcher]

  pool-scaler:
    <<: *service
    command: [run, pool-scaler]

  pool-autoscaler:
    <<: *service
    command: [run, pool-autoscaler]

  pod-keeper:
    <<: *service
    command: [run, pod-keeper]
    environment:
      <<: *kube-environment
      SANDFLEET_AGENT_IMAGE: ${SANDFLEET_AGENT_IMAGE:?build deploy/sandbox.Dockerfile and name that image here, as in docs/how-to/run-with-compose.md}
      # Whatever reaches pod IPs is in a private network, from which sandboxes themselves are kept.
      SANDFLEET_GATEWAY_RANGES: ${SANDFLEET_GATEWAY_RANGES:-10.0.0.0/8,100.64.0.0/10,172.16.0.0/12,192.168.0.0/16,fc00::/7}
      SANDFLEET_ALLOWED_RANGES: ${SANDFLEET_ALLOWED_RANGES:-}
      SANDFLEET_OPEN_CLUSTERS: ${SANDFLEET_OPEN_CLUSTERS:-}

  route-keeper:
    <<: *service
    command: [run, route-keeper]

  claimer:
    <<: *service
    command: [run, claimer]
    environment:
      <<: [*kube-environment, *signing-keys]
      SANDFLEET_GATEWAY_URL: http://127.0.0.1:8080
      SANDFLEET_DOMAIN: localhost:8080

  snapshot-keeper:
    <<: *service
    command: [run, snapshot-keeper]
    volumes: [*kubeconfig, "snapshots:/var/lib/sandfleet"]
    environment:
      <<: [*kube-environment, *signing-keys]

  template-builder:
    <<: *service
    command: [run, template-builder]
    environment:
      <<: *kube-environment
      SANDFLEET_GATEWAY_URL: http://gateway:8080

  gateway:
    <<: *service
    command: [run, gateway]
    volumes: []  # It gets no Kubernetes credentials.
    environment:
      <<: [*environment, *signing-keys]
      SANDFLEET_LISTEN: 0.0.0.0:8080
      # Short, since no other gateway takes new work meanwhile, and a preview's WebSocket never ends.
      SANDFLEET_DRAIN_SECONDS: ${SANDFLEET_DRAIN_SECONDS:-30}
      SANDFLEET_DRAIN_DELAY_SECONDS: "0"  # There is no load balancer to wait for.
    stop_grace_period: ${SANDFLEET_DRAIN_SECONDS:-30}s  # It ends with its last stream.
    ports: ["127.0.0.1:8080:8080"]

  e2b-api:
    <<: *service
    command: [run, e2b-api]
    environment:
      <<: *kube-environment
      SANDFLEET_LISTEN: 0.0.0.0:3000
      SANDFLEET_GATEWAY_URL: http://gateway:8080
    ports: ["127.0.0.1:3000:3000"]

  console:
    <<: *service
    command: [run, console]
    environment:
      <<: *kube-environment
      SANDFLEET_LISTEN: 0.0.0.0:3100
      SANDFLEET_GATEWAY_URL: http://gateway:8080
    ports: ["127.0.0.1:3100:3100"]

  cluster-synchro:
    <<: *service
    command: [run, cluster-synchro]
    environment:
      <<: [*kube-environment, *database]

  connector-server:
    <<: *service
    profiles: [connectors]  # It is not ready before the first `sandfleet clusters add --connector`.
    command: [run, connector-server]
    environment:
      <<: [*kube-environment, *signing-keys]
      SANDFLEET_LISTEN: 0.0.0.0:8132
      SANDFLEET_PROXY_LISTEN: 0.0.0.0:8133
      SANDFLEET_DRAIN_SECONDS: "5"  # No other replica takes the links meanwhile.
      SANDFLEET_DRAIN_DELAY_SECONDS: "0"
    ports: ["${SANDFLEET_CONNECTORS_ADDRESS:-127.0.0.1:8132}:8132"]

  search:
    <<: *service
    entrypoint: [sh, -c]
    command: ["python3 -m sandfleet.resources.certificates /tmp search && exec sandfleet run search"]
    environment:
      <<: [*kube-environment, *database]
      SANDFLEET_LISTEN: 0.0.0.0:8443
      SANDFLEET_TLS_CERT_FILE: /tmp/tls.crt
      SANDFLEET_TLS_KEY_FILE: /tmp/tls.key
    ports: ["127.0.0.1:8443:8443"]

  reflector:
    <<: *service
    command: [run, reflector]

  sharder:
    <<: *service
    command: [run, sharder]

configs:
  nats:
    content: |
      port: 4222
      http: 127.0.0.1:8222
      max_payload: 8MB
      jetstream { store_dir: /data, cipher: aes, key: $$STORE_KEY }

volumes:
  nats:
  nats-key:
  postgres:
  snapshots:

# A cluster in a privileged container, for docker-compose.yml. See docs/how-to/run-with-compose.md.

x-in-k3s: &in-k3s
  volumes: ["kubeconfig:/etc/sandfleet/kubeconfig:ro"]  # In place of your own.
  environment: {KUBECONFIG: /etc/sandfleet/kubeconfig/k3s}
  depends_on:
    k3s: {condition: service_healthy}

# Pod addresses exist only in k3s's own network.
x-beside-pods: &beside-pods
  network_mode: service:k3s

services:
  k3s:
    image: ${K3S_IMAGE:-rancher/k3s:v1.34.1-k3s1}
    command: [server, --tls-san=k3s, --disable=traefik, --disable=servicelb, --disable=metrics-server]
    privileged: true
    restart: unless-stopped
    tmpfs: [/run, /var/run]
    hostname: k3s  # The Node's name, which must outlive the container.
    networks:
      default: {aliases: [gateway]}
    volumes: ["k3s:/var/lib/rancher/k3s", "k3s-node:/etc/rancher/node", "kubeconfig:/shared"]
    ports: ["127.0.0.1:6443:6443", "127.0.0.1:8080:8080"]
    healthcheck:
      # It also hands the other containers a kubeconfig with the name by which they reach it.
      test:
        - CMD-SHELL
        - >-
          kubectl get --raw /readyz && sed s/127.0.0.1/k3s/ /etc/rancher/k3s/k3s.yaml > /shared/new
          && chmod 644 /shared/new && mv /shared/new /shared/k3s
      interval: 5s
      retries: 60

  install: *in-k3s
  watcher: *in-k3s
  pool-scaler: *in-k3s
  pool-autoscaler: *in-k3s
  pod-keeper: *in-k3s
  route-keeper: *in-k3s
  template-builder: *in-k3s
  e2b-api: *in-k3s
  console: *in-k3s
  cluster-synchro: *in-k3s
  search: *in-k3s
  reflector: *in-k3s
  sharder: *in-k3s
  claimer:
    <<: [*in-k3s, *beside-pods]
  snapshot-keeper:
    <<: [*in-k3s, *beside-pods]
    environment:
      KUBECONFIG: /etc/sandfleet/kubeconfig/k3s
      SANDFLEET_HEALTH_ADDRESS: 0.0.0.0:9092
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9092/readyz', timeout=2)"]
  gateway:
    <<: *beside-pods
    ports: !reset []
    environment:
      SANDFLEET_HEALTH_ADDRESS: 0.0.0.0:9091  # The claimer has 9090 there.
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:9091/readyz', timeout=2)"]

volumes:
  k3s:
  k3s-node:
  kubeconfig:

"""The files and the five processes of one Kubernetes cluster."""

import platform
import sys
from pathlib import Path

from sandfleet.devstack.addresses import LOOPBACK, pod_network
from sandfleet.devstack.parts import Part
from sandfleet.devstack.processes import inherited_env
from sandfleet.devstack.state import State

CLIENT_RATE_FLAGS = ("--kube-api-qps=2000", "--kube-api-burst=4000")
ETCD_QUOTA_BYTES = 8 << 30
# The default, a collection whenever the heap doubles, takes a good share of a small machine's CPU.
GO_ENV = {"GOGC": "200"}
KUBELET_CLIENT = "kube-apiserver-kubelet-client"
NO_SIMULATED_FIREWALL = "the simulated node runs nothing, so it cannot enforce network rules"


class Cluster:
    def __init__(self, directory: Path, state: State, name: str) -> None:
        self._directory = directory
        self._state = state
        self.name = name
        self.home = directory / "clusters" / name
        self.certificate = self.home / "server.crt"
        self.key = self.home / "server.key"
        self.service_account_key = self.home / "service-accounts.key"
        # The API server shows it to kubelets. It is its own authority, and the cluster's for clients.
        self.client_certificate = self.home / "kubelet-client.crt"
        self.client_key = self.home / "kubelet-client.key"
        self.tokens = self.home / "tokens.csv"
        self.kubeconfig = self.home / "kubeconfig"
        self.node_warnings = self.home / "node-warnings.txt"
        self._no_firewall = self.home / "no-firewall.txt"

    @property
    def url(self) -> str:
        return f"https://{self._state.address(f'{self.name}-apiserver')}"

    @property
    def no_firewall(self) -> str:
        """Why its node cannot run a sandbox's firewall; empty if it can. Known once the node is ready."""
        if self._state.node != "process":
            return NO_SIMULATED_FIREWALL
        return self._no_firewall.read_text() if self._no_firewall.exists() else ""

    def stages(self) -> list[list[Part]]:
        """Every part. Those of one stage start together, once the stage before is ready."""
        return [[self.etcd()], [self.apiserver()], [self.controller_manager(), self.scheduler(), self.node()]]

    def etcd(self) -> Part:
        name = f"{self.name}-etcd"
        client_url = f"http://{self._state.address(name)}"
        peer_url = f"http://{self._state.address(f'{name}/peer')}"
        command = [
            self._state.programs["etcd"],
            f"--data-dir={self.home / 'etcd'}",
            f"--listen-client-urls={client_url}",
            f"--advertise-client-urls={client_url}",
            f"--listen-peer-urls={peer_url}",
            f"--initial-advertise-peer-urls={peer_url}",
            f"--initial-cluster=default={peer_url}",
            f"--quota-backend-bytes={ETCD_QUOTA_BYTES}",
            # A stack that ends with its owner, as a test's does, need not survive a crash of the machine.
            *(["--unsafe-no-fsync"] if self._state.owner else []),
            # A lone etcd has to wait out one election before it serves.
            "--heartbeat-interval=60",
            "--election-timeout=300",
            "--logger=zap",
            "--log-level=warn",
        ]
        env = GO_ENV | inherited_env()
        if platform.machine() == "aarch64":
            env["ETCD_UNSUPPORTED_ARCH"] = "arm64"  # etcd 3.4 refuses to start without it.
        return Part(name=name, command=command, env=env, port=self._state.port(name), ready_path="/health")

    def apiserver(self) -> Part:
        return self._kubernetes_part(
            "apiserver",
            f"--etcd-servers=http://{self._state.address(f'{self.name}-etcd')}",
            f"--advertise-address={LOOPBACK}",
            # Endpoints may not hold a loopback address.
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/16",
            f"--token-auth-file={self.tokens}",
            f"--client-ca-file={self.client_certificate}",
            f"--kubelet-client-certificate={self.client_certificate}",
            f"--kubelet-client-key={self.client_key}",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            f"--service-account-key-file={self.service_account_key}",
            f"--service-account-signing-key-file={self.service_account_key}",
            # Otherwise a new node takes no pods until the controller manager has noticed that it is ready.
            "--disable-admission-plugins=TaintNodesByCondition",
            # Fairness would queue the services but exempt the administrator, and so skew comparisons.
            "--enable-priority-and-fairness=false",
            "--max-requests-inflight=2000",
            "--max-mutating-requests-inflight=2000",
            # Otherwise open watches hold up a shutdown for a minute.
            "--shutdown-watch-termination-grace-period=1s",
            needs="etcd",
        )

    def controller_manager(self) -> Part:
        return self._kubernetes_part(
            "controller-manager",
            f"--kubeconfig={self.kubeconfig}",
            "--leader-elect=false",
            *CLIENT_RATE_FLAGS,
            f"--service-account-private-key-file={self.service_account_key}",
            f"--root-ca-file={self.certificate}",
            f"--cluster-signing-kubelet-serving-cert-file={self.certificate}",
            f"--cluster-signing-kubelet-serving-key-file={self.key}",
            # The nodes attach no volumes, and this controller would look for some ten times a second.
            "--controllers=*,-persistentvolume-attach-detach-controller",
            f"--flex-volume-plugin-dir={self.home / 'volume-plugins'}",
            # So that stopping the API server for a while does not make every pod unready afterwards.
            "--node-monitor-grace-period=5m",
            needs="apiserver",
            ready_path="/healthz",
        )

    def scheduler(self) -> Part:
        flags = [f"--kubeconfig={self.kubeconfig}", "--leader-elect=false", *CLIENT_RATE_FLAGS]
        return self._kubernetes_part("scheduler", *flags, needs="apiserver", ready_path="/healthz")

    def node(self) -> Part:
        name = f"{self.name}-node"
        command = [
            *(sys.executable, "-P", "-m", "sandfleet.devstack.node"),
            f"--kind={self._state.node}",
            f"--name={name}",
            f"--kubeconfig={self.kubeconfig}",
            f"--port={self._state.port(name)}",
            f"--kubelet-port={self._state.port(f'{name}/kubelet')}",
            f"--certificate={self.certificate}",
            f"--key={self.key}",
            f"--client-certificate={self.client_certificate}",
            f"--network={pod_network(self._state.slot, self._state.clusters.index(self.name))}",
            f"--stack={self._directory}",
            f"--homes={self.home / 'pods'}",
            f"--volumes={self.home / 'volumes'}",
            f"--logs={self._directory / 'logs' / 'pods' / self.name}",
            f"--warnings={self.node_warnings}",
            f"--no-firewall={self._no_firewall}",
            *(
                f"--{program}={self._state.programs.get(program, '')}"
                for program in ("bwrap", "pasta", "node", "nftables")
            ),
        ]
        return Part(name=name, command=command, env=inherited_env(), port=self._state.port(name))

    def _kubernetes_part(self, role: str, *flags: str, needs: str, ready_path: str = "/readyz") -> Part:
        name = f"{self.name}-{role}"
        command = [
            self._state.programs[f"kube-{role}"],
            f"--bind-address={LOOPBACK}",
            f"--secure-port={self._state.port(name)}",
            f"--tls-cert-file={self.certificate}",
            f"--tls-private-key-file={self.key}",
            *flags,
        ]
        return Part(
            name=name,
            command=command,
            env=GO_ENV | inherited_env(),
            port=self._state.port(name),
            ready_path=ready_path,
            certificate=self.certificate,
            # The others cannot check a token, and show their health to anyone.
            token=self._state.admin_tokens[self.name] if role == "apiserver" else None,
            needs=[f"{self.name}-{needs}"],
        )

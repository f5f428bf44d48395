"""A one-node cluster with a real kubelet and containerd. It runs until its namespaces end.

The tests start the hub with it. The member is started by a process in the member's own namespaces.
"""

import json
import os
import resource
import secrets
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import yaml

from sandfleet.devstack.credentials import Context, write_kubeconfig
from sandfleet.devstack.errors import StackError
from tests.e2e import enforcer
from tests.e2e.internet.hosts import NAME_SERVER
from tests.e2e.isolate import API_IP, BRIDGE, NODE_IP, NODE_NAME, POD_RANGE, POD_RANGE_6, SERVICE_RANGE
from tests.e2e.places import KUBECONFIG, LOGS, STATE, TOOLS
from tests.e2e.shell import run

CONFIG = STATE / "config"
CERTIFICATE, CLIENT_AUTHORITY = CONFIG / "cluster.crt", CONFIG / "clients.crt"
REGISTRY_HOSTS = CONFIG / "registries"
PAUSE_IMAGE = "localhost/pause:1"
CONTEXT = "e2e"
API_PORT = 6443
POLL_SECONDS = 0.2
VOLUMES = 120  # None is used twice.
OLD_RUNC = "old-runc"
"""A RuntimeClass whose runc has no user namespaces."""

_daemons = {}


def start(program, *arguments, label=None, variables=None, **options):
    """Options are those of `subprocess.Popen`."""
    tables = {"XTABLES_LIBDIR": str(next(TOOLS.glob("usr/lib/*/xtables")))}
    name = label or program
    with (LOGS / f"{name}.log").open("ab") as log:
        _daemons[name] = subprocess.Popen(
            [program, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=os.environ | tables | (variables or {}),
            **options,
        )


def stop(name):
    daemon = _daemons.pop(name)
    daemon.kill()
    daemon.wait()


def check_daemons():
    for name, daemon in _daemons.items():
        if daemon.poll() is not None:
            raise StackError.with_log(f"{name} has ended", LOGS / f"{name}.log")


def wait_for(probe, seconds=120):
    """Its first true value. A failure counts as false, unless a daemon has ended."""
    deadline = time.monotonic() + seconds
    while True:
        check_daemons()
        try:
            value = probe()
            assert value, f"still {value!r} after {seconds} s"
            return value
        except (AssertionError, StackError):
            if time.monotonic() > deadline:
                raise
        time.sleep(POLL_SECONDS)


def kubectl(*arguments, **options):
    return run("kubectl", *arguments, **options)


def get(*arguments):
    """An object, or a list of them."""
    found = json.loads(kubectl("get", *arguments, "-o", "json"))
    return found.get("items", found)


def apply(*objects, context=CONTEXT):
    kubectl(f"--context={context}", "apply", "-f", "-", input=yaml.safe_dump_all(objects))


def start_runtime():
    CONFIG.mkdir()
    bridge = {"type": "bridge", "bridge": BRIDGE, "isGateway": True, "hairpinMode": True}
    addresses = {
        "type": "host-local",
        "ranges": [[{"subnet": POD_RANGE}], [{"subnet": POD_RANGE_6}]],
        "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}],
    }
    network = {"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge | {"ipam": addresses}]}
    _write("pods.conflist", json.dumps(network))
    # Without restrict_oom_score_adj no pod starts where root lacks CAP_SYS_RESOURCE. The opt plugin writes
    # to /opt.
    config = f"""
        version = 2
        disabled_plugins = ["io.containerd.internal.v1.opt"]
        [plugins."io.containerd.grpc.v1.cri"]
        restrict_oom_score_adj = true
        disable_apparmor = true
        sandbox_image = "{PAUSE_IMAGE}"
        registry.config_path = "{REGISTRY_HOSTS}"
        cni = {{ bin_dir = "{TOOLS}/usr/lib/cni", conf_dir = "{CONFIG}" }}
        [plugins."io.containerd.grpc.v1.cri".containerd.runtimes]
        runc = {{ runtime_type = "io.containerd.runc.v2" }}
        {OLD_RUNC}.runtime_type = "io.containerd.runc.v2"
        {OLD_RUNC}.options.BinaryName = "{TOOLS}/usr/sbin/runc"
    """
    start("containerd", "--config", _write("containerd.toml", config))
    wait_for(lambda: run("ctr", "version"))


def start_cluster():
    """The pause image must have been loaded."""
    _start_control_plane()
    _start_node()
    _start_enforcer()
    _offer_volumes()
    apply(
        {
            "apiVersion": "node.k8s.io/v1",
            "kind": "RuntimeClass",
            "metadata": {"name": OLD_RUNC},
            "handler": OLD_RUNC,
        }
    )
    wait_for(lambda: kubectl("get", "serviceaccount/default", "configmap/kube-root-ca.crt"))
    kubectl("wait", "--for=condition=Ready", "--timeout=100s", f"node/{wait_for(_node)['metadata']['name']}")
    wait_for(lambda: not _node()["spec"].get("taints"))
    wait_for(lambda: run("getent", "hosts", "kubernetes.default.svc.cluster.local"))


@contextmanager
def without_feature(gate):
    """The API server alone, which then drops the gate's fields from new Pods."""
    name, *arguments = _daemons["kube-apiserver"].args

    def restart(*more):
        stop(name)
        start(name, *arguments, *more)
        wait_for(lambda: kubectl("get", "--raw=/readyz"))

    restart(f"--feature-gates={gate}=false")
    try:
        yield
    finally:
        restart()


@contextmanager
def suspended(daemon):
    _daemons[daemon].send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        _daemons[daemon].send_signal(signal.SIGCONT)


@contextmanager
def without_enforcer():
    """As under a network plugin that ignores NetworkPolicy."""
    stop("enforcer")
    run("nft", f"delete table {enforcer.TABLE}")
    try:
        yield
    finally:
        _start_enforcer()


def _start_enforcer():
    start(sys.executable, "-m", enforcer.__name__, label="enforcer")
    wait_for(lambda: run("nft", f"list table {enforcer.TABLE}"))


def _node():
    return get("node", NODE_NAME)


def _write(name, text):
    (CONFIG / name).write_text(text)
    return CONFIG / name


def _start_control_plane():
    token, account_key = secrets.token_hex(16), CONFIG / "accounts.key"
    names = f"IP:127.0.0.1,IP:{API_IP},IP:10.96.0.1,DNS:kubernetes.default.svc"
    _, key = _issue(CERTIFICATE.stem, f"/CN={NODE_NAME}", "-addext", f"subjectAltName={names}")
    run("openssl", "ecparam", "-name", "prime256v1", "-genkey", "-noout", "-out", account_key)
    write_kubeconfig(KUBECONFIG, {CONTEXT: Context(f"https://{API_IP}:{API_PORT}", CERTIFICATE, token)})
    os.environ["KUBECONFIG"] = str(KUBECONFIG)
    etcd = "http://127.0.0.1:2379"
    start(
        *("etcd", "--data-dir=/var/lib/etcd", "--unsafe-no-fsync"),
        *(f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}"),
    )
    start(
        "kube-apiserver",
        *(f"--etcd-servers={etcd}", "--authorization-mode=RBAC"),
        *(f"--advertise-address={API_IP}", f"--bind-address={API_IP}"),
        *(f"--tls-cert-file={CERTIFICATE}", f"--tls-private-key-file={key}"),
        f"--token-auth-file={_write('tokens.csv', f'{token},admin,admin,system:masters')}",
        "--service-account-issuer=https://kubernetes.default.svc",
        *(f"--service-account-key-file={account_key}", f"--service-account-signing-key-file={account_key}"),
        f"--service-cluster-ip-range={SERVICE_RANGE}",
        *_kubelet_flags(),
        *_aggregation_flags(),
    )
    wait_for(lambda: kubectl("get", "--raw=/readyz"))
    common = (f"--kubeconfig={KUBECONFIG}", "--leader-elect=false", "--secure-port=0")
    start("kube-scheduler", *common)
    start(
        *("kube-controller-manager", *common, f"--root-ca-file={CERTIFICATE}"),
        *(f"--service-account-private-key-file={account_key}", "--flex-volume-plugin-dir=/var/lib/flex"),
        "--pvclaimbinder-sync-period=2s",
    )


def _issue(name, subject, *options):
    """A certificate and its key. It is self-signed, unless the options name an authority."""
    certificate, key = CONFIG / f"{name}.crt", CONFIG / f"{name}.key"
    run(
        *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "2", "-subj", subject),
        *(*options, "-keyout", key, "-out", certificate),
    )
    return certificate, key


def _kubelet_flags():
    """As kubeadm has them, for logs and exec."""
    _, signing_key = _issue(CLIENT_AUTHORITY.stem, "/CN=clients")
    certificate, key = _issue(
        *("kubelet-client", "/O=system:masters/CN=kube-apiserver-kubelet-client"),
        *("-CA", CLIENT_AUTHORITY, "-CAkey", signing_key),
        *("-addext", "basicConstraints=CA:FALSE", "-addext", "extendedKeyUsage=clientAuth"),
    )
    return [
        *(f"--kubelet-client-certificate={certificate}", f"--kubelet-client-key={key}"),
        f"--client-ca-file={CLIENT_AUTHORITY}",
        "--kubelet-preferred-address-types=InternalIP,ExternalIP,Hostname",
    ]


def _aggregation_flags():
    """As every real cluster has them, for APIServices."""
    certificate, key = _issue("front-proxy", "/CN=front-proxy")
    return [
        *(f"--proxy-client-cert-file={certificate}", f"--proxy-client-key-file={key}"),
        *(f"--requestheader-client-ca-file={certificate}", "--requestheader-allowed-names=front-proxy"),
        *("--requestheader-username-headers=X-Remote-User", "--requestheader-group-headers=X-Remote-Group"),
        "--requestheader-extra-headers-prefix=X-Remote-Extra-",
    ]


def _start_node():
    kubelet = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": "unix:///run/containerd/containerd.sock",
        "cgroupDriver": "cgroupfs",
        "protectKernelDefaults": True,  # It fails instead of changing a sysctl.
        "failSwapOn": False,
        "resolvConf": "",
        "clusterDNS": [NODE_IP],
        "clusterDomain": "cluster.local",
        "volumePluginDir": "/var/lib/flex",
        "authentication": {"webhook": {"enabled": False}, "x509": {"clientCAFile": str(CLIENT_AUTHORITY)}},
        "authorization": {"mode": "AlwaysAllow"},
        "evictionHard": {"memory.available": "100Mi"},
        "imageGCHighThresholdPercent": 100,  # A collected image cannot be pulled again.
        "oomScoreAdj": 0,
        "maxOpenFiles": resource.getrlimit(resource.RLIMIT_NOFILE)[1],
    }
    proxy = {
        "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
        "kind": "KubeProxyConfiguration",
        "clientConnection": {"kubeconfig": str(KUBECONFIG)},
        "mode": "nftables",
        "clusterCIDR": POD_RANGE,
        "nodePortAddresses": ["0.0.0.0/0"],  # The member knows the hub by another address than the node's.
        "oomScoreAdj": 0,
        "conntrack": {"maxPerCore": 0},  # The table's size is host-wide.
    }
    dns = f"""
        . {{
            bind {NODE_IP}
            errors
            kubernetes cluster.local {{
                kubeconfig {KUBECONFIG} {CONTEXT}
            }}
            forward . {NAME_SERVER}
        }}
    """
    config = _write("kubelet.yaml", yaml.safe_dump(kubelet))
    start("kubelet", f"--config={config}", f"--kubeconfig={KUBECONFIG}", f"--node-ip={NODE_IP}")
    start("kube-proxy", f"--config={_write('kube-proxy.yaml', yaml.safe_dump(proxy))}")
    start("coredns", "-conf", _write("Corefile", dns))


def _offer_volumes():
    """There is no provisioner. Like a new disk, each is root's unless its Pod has an fsGroup."""
    default = {"storageclass.kubernetes.io/is-default-class": "true"}
    objects = [
        {
            "apiVersion": "storage.k8s.io/v1",
            "kind": "StorageClass",
            "metadata": {"name": "local", "annotations": default},
            "provisioner": "kubernetes.io/no-provisioner",
            "volumeBindingMode": "WaitForFirstConsumer",
        }
    ]
    here = {"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE_NAME]}
    for number in range(VOLUMES):
        path = Path(f"/var/lib/volumes/{number}")
        path.mkdir(parents=True)
        spec = {
            "storageClassName": "local",
            "capacity": {"storage": "100Gi"},
            "accessModes": ["ReadWriteOnce"],
            "local": {"path": str(path)},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
        }
        metadata = {"name": f"local-{number}"}
        objects.append({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": metadata, "spec": spec})
    apply(*objects)

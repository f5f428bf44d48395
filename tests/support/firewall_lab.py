"""The real firewall in a "Pod", joined to an "internet" that has no way out. It needs no root.

Both are network namespaces. Every address but the Pod's is the internet's own, so a test can serve any.
"""

import contextlib
import http.client
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import threading

from sandfleet.devstack.programs import NFTABLES, find_libraries
from sandfleet.egress import pod, wire
from sandfleet.egress.encryption import encrypt
from sandfleet.envd.signing import SIGNATURE_HEADER, Signer

POD_UID = "lab-pod"
POD, POD_6 = "10.244.0.2", "fd00:244::2"
NODE, NODE_6 = "10.244.0.1", "fd00:244::1"
RESOLVER, SEARCH_DOMAIN = "10.96.0.10", "lab.svc.cluster.local"
PUBLIC, PUBLIC_6 = "203.0.113.10", "2001:db8::10"
OTHER, OTHER_6 = "198.51.100.20", "2001:db8:1::20"
PRIVATE, PRIVATE_6 = "10.1.2.3", "fd00:1::3"
BOUNDARY = {"blocked": [], "allowed": ["2000::/3"]}
SEED = "5e" * 32
SECONDS = 30
TCP, UDP = socket.SOCK_STREAM, socket.SOCK_DGRAM

# It keeps a namespace, and makes sockets in it, until its standard input closes.
HOLDER = """
import socket, struct
channel = socket.socket(fileno=0)
channel.send(b".")
while request := channel.recv(12):
    with socket.socket(*struct.unpack("3i", request)) as made:
        socket.send_fds(channel, [b"."], [made.fileno()])
"""
INTERNET_SETUP = f"""
echo 1 > /proc/sys/net/ipv4/ip_nonlocal_bind
echo 1 > /proc/sys/net/ipv6/ip_nonlocal_bind
echo 0 > /proc/sys/net/ipv6/conf/default/accept_dad
ip -batch - <<END
link set lo up
link add node type veth peer name eth0 netns $0
address add {NODE}/24 dev node
address add {NODE_6}/64 dev node nodad
link set node up
route add local 0.0.0.0/0 dev lo table main
route add local ::/0 dev lo table main
END
"""
POD_SETUP = f"""
mount --bind "$0" /etc/resolv.conf
echo 0 0 > /proc/sys/net/ipv4/ping_group_range
echo 0 > /proc/sys/net/ipv4/ip_unprivileged_port_start
echo 0 > /proc/sys/net/ipv6/conf/eth0/accept_dad
ip -batch - <<END
link set lo up
address add {POD}/24 dev eth0
address add {POD_6}/64 dev eth0 nodad
link set eth0 up
route add default via {NODE}
route add ::/0 via {NODE_6}
END
"""


def allow(*ranges, source="allowOut", **more):
    return {"action": "allow", "ranges": list(ranges), "source": source, **more}


def deny(*ranges, source="denyOut", **more):
    return {"action": "deny", "ranges": list(ranges), "source": source, **more}


def configuration_of(*chains, boundary=BOUNDARY, **more):
    return {"boundary": boundary, "chains": list(chains) or [[]], "authoritySeed": SEED, **more}


def family_of(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


class Keyring:
    def __init__(self, secret=b"k"):
        self._secret = secret

    def derive(self, purpose):
        return {"lab": self._secret * 32}


class Namespace:
    def __init__(self, *command):
        self._lock = threading.Lock()
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._holder = subprocess.Popen(
                [*command, sys.executable, "-I", "-S", "-c", HOLDER], stdin=theirs
            )
        assert self._channel.recv(1), "cannot make a network namespace"
        self.pid = self._holder.pid
        self.enter = (
            "nsenter",
            f"--target={self.pid}",
            "--user",
            "--net",
            "--mount",
            "--preserve-credentials",
        )

    def close(self):
        self._channel.close()
        self._holder.wait(SECONDS)

    def socket(self, family=socket.AF_INET, kind=TCP, protocol=0):
        """This process has every capability over it. `Lab.run` is for what user code may not do."""
        with self._lock:
            self._channel.send(struct.pack("3i", family, kind, protocol))
            _, (number,), _, _ = socket.recv_fds(self._channel, 1, 1)
        os.set_inheritable(number, False)
        made = socket.socket(fileno=number)
        made.settimeout(SECONDS)
        return made

    def listen(self, address, port=0, kind=TCP):
        """`::` takes IPv4 too."""
        made = self.socket(family_of(address), kind)
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, True)
        made.bind((address, port))
        if kind == socket.SOCK_STREAM:
            made.listen(1024)
        return made

    def connect(self, address, port, kind=TCP):
        made = self.socket(family_of(address), kind)
        try:
            made.connect((address, port))
        except OSError:
            made.close()
            raise
        return made

    def shell(self, script, argument=""):
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        assert shutil.which("ip", path=path), "the firewall's tests need iproute2"
        command = [*self.enter, "sh", "-ec", script, str(argument)]
        subprocess.run(command, env={"PATH": path}, check=True, timeout=SECONDS)


class Lab:
    """`variables` are added to the firewall's. It starts closed, until the first `push`."""

    def __init__(self, directory, variables=None):
        self.state, self.trust = directory / "state", directory / "trust"
        self.resolv_conf, self.log = directory / "resolv.conf", directory / "firewall.log"
        self.signer = Signer(Keyring())
        self.variables = {
            "PATH": os.environ["PATH"],
            "LD_LIBRARY_PATH": str(find_libraries(NFTABLES, directory / "fetch.log", print)),
            pod.POD_UID_VARIABLE: POD_UID,
            pod.PUBLIC_KEYS_VARIABLE: self.signer.public_keys,
            pod.STATE_DIRECTORY_VARIABLE: str(self.state),
            pod.TRUST_DIRECTORY_VARIABLE: str(self.trust),
            **(variables or {}),
        }
        self.firewall = None

    def __enter__(self):
        self.state.mkdir()
        self.trust.mkdir()
        self.resolv_conf.write_text(f"nameserver {RESOLVER}\nsearch {SEARCH_DOMAIN}\noptions ndots:5\n")
        with contextlib.ExitStack() as cleanup:
            self.internet = Namespace("unshare", "--map-root-user", "--net", "--mount")
            cleanup.callback(self.internet.close)
            self.pod = Namespace(*self.internet.enter, "unshare", "--net", "--mount")
            cleanup.callback(self.pod.close)
            self.internet.shell(INTERNET_SETUP, self.pod.pid)
            self.pod.shell(POD_SETUP, self.resolv_conf)
            cleanup.callback(self.kill)
            self.start()
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()
        assert "Traceback" not in self.log.read_text(), self.log.read_text()

    def start(self):
        """Returns once the firewall listens."""
        only_net_admin = ("setpriv", "--bounding-set=-all,+net_admin", "--inh-caps=-all", "--pdeathsig=KILL")
        command = [*self.pod.enter, *only_net_admin, sys.executable, "-P", "-m", "sandfleet.firewall"]
        self.firewall = subprocess.Popen(
            command, env=self.variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        first = self.firewall.stdout.readline()
        self.log.touch()
        assert '"started"' in first, first + self.firewall.stdout.read()
        self._copier = threading.Thread(target=self._copy_log, args=(self.firewall.stdout,))
        self._copier.start()

    def _copy_log(self, lines):
        with lines, self.log.open("a", buffering=1) as log:
            for line in lines:
                log.write(line)

    def kill(self):
        self.firewall.kill()
        self.firewall.wait(SECONDS)
        if copier := getattr(self, "_copier", None):
            copier.join()

    def user(self, *command):
        """The command that runs this as the sandbox's root, who has no capabilities."""
        return [*self.pod.enter, "setpriv", "--bounding-set=-all", "--inh-caps=-all", *map(str, command)]

    def run(self, code):
        """Python, as the sandbox's root. Gives what it prints."""
        command = self.user(sys.executable, "-I", "-S", "-c", code)
        done = subprocess.run(command, capture_output=True, text=True, timeout=SECONDS)
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def send(self, method, path, body=None, *, signer=None, pod_uid=POD_UID):
        """Sends a request from the node, and gives its connection. `signer=False` leaves it unsigned.

        A body in bytes is sent as it is. Any other is sent as JSON, and encrypted if it is a push.
        """
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
            if method == "PUT":
                body = encrypt(body, self.request("GET", path)[1]["publicKey"])
        connection, headers = http.client.HTTPConnection(POD), {}
        connection.sock = self.internet.connect(POD, pod.CONTROL_PORT)
        if body is not None and signer is not False:
            headers[SIGNATURE_HEADER] = (signer or self.signer).sign(path, pod_uid, body)
        connection.request(method, path, body, headers)
        return connection

    def request(self, *arguments, **options):
        """The status and the answer."""
        return answer_of(self.send(*arguments, **options))

    def push(self, *chains, **more):
        """Takes the arguments of `configuration_of`."""
        revision = self.request("GET", wire.CONFIGURATION_PATH)[1]["revision"]
        push = {"configuration": configuration_of(*chains, **more), "stamp": {}, "replaces": revision}
        status, answer = self.request("PUT", wire.CONFIGURATION_PATH, push)
        assert status == 200, answer

    def denials(self, *, unreported=True, wait=0):
        status, answer = self.request(
            "POST", wire.DENIALS_PATH, {"unreported": unreported, "waitSeconds": wait}
        )
        assert status == 200, answer
        return answer


def answer_of(connection):
    with contextlib.closing(connection):
        response = connection.getresponse()
        return response.status, json.loads(response.read())

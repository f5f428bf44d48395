"""kubectl against the hub, for a Pod that a real kubelet runs in a member behind a connector."""

import contextlib
import fcntl
import os
import pty
import random
import signal
import struct
import subprocess
import termios
import urllib.request
from subprocess import PIPE

import pytest

from tests.e2e import images, node

# Its first process answers each line that it is sent.
SCRIPT = (
    'mkdir -p /tmp/www; httpd -p 8000 -h /tmp/www; echo started; while read line; do echo "got $line"; done'
)


@pytest.fixture
def kubectl(offloaded, member):
    """The start of a command in a namespace whose Pod `box` runs in the member."""
    container = {"name": "main", "image": images.BUSYBOX, "command": ["sh", "-c", SCRIPT], "stdin": True}
    spec = {"containers": [container], "terminationGracePeriodSeconds": 1}
    node.apply(
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": offloaded, "name": "box"}, "spec": spec}
    )
    node.kubectl("-n", offloaded, "wait", "--for=condition=Ready", "pod/box", "--timeout=110s")
    assert node.get("-n", offloaded, "pod", "box")["spec"]["nodeName"] == member.virtual_node
    node.wait_for(lambda: node.kubectl("-n", offloaded, "logs", "box") == "started\n")
    return ("kubectl", "-n", offloaded)


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(command, **{"stdin": PIPE, "stdout": PIPE, "bufsize": 0} | options) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(*command, **options):
    done = subprocess.run(command, capture_output=True, timeout=120, **{"input": b""} | options)
    return done.returncode, done.stdout, done.stderr


def test_logs_exec_attach_cp_and_port_forward_work_through_the_hub(kubectl, tmp_path):
    data = random.Random(1).randbytes(16 << 20)
    for websockets in ("true", "false"):
        env = os.environ | {"KUBECTL_REMOTE_COMMAND_WEBSOCKETS": websockets}
        command = (*kubectl, "exec", "-i", "box", "--", "sh", "-c", 'cat; echo "$0" >&2; exit 7', "a &b=ü")
        code, out, err = finished(*command, input=data, env=env)
        assert (code, out == data, err.startswith("a &b=ü\n".encode())) == (7, True, True), err

    (tmp_path / "sent").write_bytes(data)
    assert finished(*kubectl, "cp", tmp_path / "sent", "box:/tmp/www/file")[0] == 0
    assert finished(*kubectl, "cp", "box:/tmp/www/file", tmp_path / "back")[0] == 0
    assert (tmp_path / "back").read_bytes() == data

    for websockets in ("true", "false"):
        env = os.environ | {"KUBECTL_PORT_FORWARD_WEBSOCKETS": websockets}
        with running(*kubectl, "port-forward", "--address=127.0.0.1", "box", ":8000", env=env) as forward:
            address = forward.stdout.readline().split()[2].decode()
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            with direct.open(f"http://{address}/file", timeout=60) as response:
                assert response.read() == data

    with running(*kubectl, "logs", "-f", "box") as log, running(*kubectl, "attach", "-iq", "box") as attached:
        assert log.stdout.readline() == b"started\n"
        attached.stdin.write(b"hello\n")
        assert attached.stdout.readline() == log.stdout.readline() == b"got hello\n"
    time, line = finished(*kubectl, "logs", "--tail=1", "--timestamps", "--since=1h", "box")[1].split(b" ", 1)
    assert (time[:2], line) == (b"20", b"got hello\n")


def test_a_terminals_size_and_its_changes_reach_the_pod(kubectl):
    ours, theirs = pty.openpty()
    shown = bytearray()

    def resize(rows, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def shows(text):
        with contextlib.suppress(BlockingIOError):
            shown.extend(os.read(ours, 65536))
        assert text in shown, shown[-300:]
        return True

    os.set_blocking(ours, False)
    resize(31, 97)
    command = (*kubectl, "exec", "-it", "box", "--", "sh", "-c", "while sleep 0.2; do stty size; done")
    with (
        os.fdopen(ours, "rb", 0),
        os.fdopen(theirs, "r+b", 0) as tty,
        running(*command, stdin=tty, stdout=tty) as shell,
    ):
        node.wait_for(lambda: shows(b"31 97"), 30)
        resize(50, 132)
        shell.send_signal(signal.SIGWINCH)
        node.wait_for(lambda: shows(b"50 132"), 30)

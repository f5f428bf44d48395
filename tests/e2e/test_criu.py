"""A pause that keeps the processes and frees the Pod, in the pool of deploy/examples/criu-pool.yaml."""

import json
from pathlib import Path

import pytest
from e2b import PtySize
from e2b_code_interpreter import Sandbox

from sandfleet.client import SandfleetError
from tests.e2e import images, node, pools
from tests.e2e.pools import claim, output, stock_pool

# It counts its requests in memory. It also holds what is easily lost: a lock, a deleted file, a file in
# /dev/shm, and a connection that its peer has reset.
SERVER = """
import fcntl, http.server, itertools, os, socket, struct, tempfile, time
fcntl.flock(lock := open("/tmp/lock", "w"), fcntl.LOCK_EX)
(deleted := tempfile.TemporaryFile(buffering=0)).write(b"deleted")
(shared := open("/dev/shm/shared", "wb+", 0)).write(b"shared")
with socket.create_server(("", 0)) as peer:
    reset = socket.create_connection((socket.gethostname(), peer.getsockname()[1]))
requests = itertools.count(1)
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        held = [os.pread(each.fileno(), 9, 0).decode() for each in (deleted, shared)]
        self.wfile.write(f"HTTP/1.0 200 OK\\r\\n\\r\\n{next(requests)} {' '.join(held)}".encode())
http.server.ThreadingHTTPServer(("", 8000), Handler).serve_forever()
"""
DUMP = "/run/sandfleet-criu/dump"
ASK_SERVER = "curl -sS --retry 20 --retry-delay 1 --retry-connrefused localhost:8000 2> /dev/null"
CELLS = {
    "python": (
        "import os; big = os.urandom(50 << 20); seal = hash(big); n = 0",
        "n += hash(big) == seal; print(n)",
    ),
    "js": ("let n = 0", "console.log(++n)"),
    "bash": ("n=0", "echo $((++n))"),
}
# Each leaves a process that cannot be restored elsewhere, and is named by these words.
OBSTACLES = {
    "inotify": "c = ctypes.CDLL(None); c.inotify_add_watch(c.inotify_init(), b'/tmp', 2)",
    "this Pod's own address": "s = socket.create_server((socket.gethostname(), 8001))",
    "/etc/hosts": "f = open('/etc/hosts')",
    "criu dump failed": "assert not ctypes.CDLL(None).unshare(0x10000000)",
}


def criu_pool(namespace, **pod):
    pool = stock_pool(namespace, "criu", "criu-pool.yaml", **pod)
    pools.create_namespace(namespace, "privileged")
    return pool


def start(namespace, pool):
    node.apply(pool)
    pools.wait_until_full(namespace, "criu")


def pod_uids(sandbox):
    pods = node.get("pods", "-n", sandbox.namespace, "-l", f"sandfleet.io/sandbox-id={sandbox.id}")
    return [pod["metadata"]["uid"] for pod in pods]


def cell(sandbox, code, language):
    done = sandbox.run_code(code, language=language, timeout=300)
    assert done.error is None
    return "".join(done.logs.stdout).strip()


def in_background(sandbox, code):
    program = f"import ctypes, os, socket, time; {code}; os.fork() and os._exit(0); time.sleep(9999)"
    output(sandbox, f'python -c "{program}" > /dev/null 2>&1')


def test_g12_kernels_a_shell_and_a_server_outlive_their_pod_twice(client, e2b, namespace):
    start(namespace, criu_pool(namespace))
    sdk = Sandbox.create("criu", timeout=3600, envs={"SECRET": "mine"})
    sandbox = client.get(sdk.sandbox_id)
    for language, (first, _) in CELLS.items():
        cell(sdk, first, language)
    sdk.files.write("server.py", SERVER)
    output(sandbox, "nohup python server.py > server.log 2>&1 &")
    assert output(sandbox, ASK_SERVER) == "1 deleted shared"
    terminal = sdk.pty.create(PtySize(rows=24, cols=80), timeout=0)
    sdk.pty.send_stdin(terminal.pid, b"n=0; sleep 9999 & touch typed\n")
    roots = sdk.commands.run("cat > /root/said", user="root", stdin=True, background=True, timeout=0)
    node.wait_for(lambda: sdk.files.exists("typed"))

    for turn in (1, 2):
        [before], uptime = pod_uids(sandbox), float(output(sandbox, "cut -d' ' -f1 /proc/uptime"))
        sandbox.pause()
        node.wait_for(lambda: not pod_uids(sandbox))
        assert (sandbox.pause_mode, list(client.snapshots())) == ("memory", [])
        sandbox.resume()

        assert pod_uids(sandbox) not in ([], [before]) and not sandbox.lost
        # Its clock has stood still, so it would not have run back on another node.
        nodes_uptime = float(Path("/proc/uptime").read_text().split()[0])
        assert uptime < float(output(sandbox, "cut -d' ' -f1 /proc/uptime")) < nodes_uptime
        assert [cell(sdk, again, language) for language, (_, again) in CELLS.items()] == [str(turn)] * 3
        assert output(sandbox, ASK_SERVER) == f"{turn + 1} deleted shared"
        assert output(sandbox, "flock -n /tmp/lock echo free || echo $SECRET") == "mine"
        assert output(sandbox, "echo $HOSTNAME") == output(sandbox, "cat /etc/hostname")
        sdk.pty.send_stdin(terminal.pid, b"echo $((++n)) $(jobs -r | wc -l) > typed\n")
        node.wait_for(lambda turn=turn: sdk.files.read("typed") == f"{turn} 1\n")
        sdk.commands.send_stdin(roots.pid, f"{turn}")
    node.wait_for(lambda: output(sandbox, "sudo cat /root/said") == "12")

    [copy] = sandbox.fork(1, timeout_seconds=300).sandboxes
    left = f"ls server.py; pgrep -fx 'python server.py'; sudo find {DUMP} /dev/shm/shared -type f"
    assert copy.run(left).stdout == "server.py\n"
    assert output(sandbox, f"sudo ls {DUMP}") == ""


def test_g12_what_criu_cannot_keep_is_frozen_in_its_pod_and_named(client, namespace):
    start(namespace, criu_pool(namespace))
    sandbox = claim(client, namespace, "criu")
    pod = pod_uids(sandbox)

    for words, code in OBSTACLES.items():
        in_background(sandbox, code)
        sandbox.pause()
        assert sandbox.pause_mode == "memory" and words in sandbox.message
        sandbox.resume()

        assert pod_uids(sandbox) == pod
        output(sandbox, "kill $(pgrep -f 'sleep.999[9]' -r S)")


def test_g12_a_restore_that_fails_leaves_the_sandbox_paused_with_its_files(client, namespace):
    pool = criu_pool(namespace)
    volume = {"metadata": {"name": "data"}, "spec": {"resources": {"requests": {"storage": "1Gi"}}}}
    pool["spec"]["volumeClaimTemplates"] = [volume]
    pool["spec"]["template"]["spec"]["containers"][0]["volumeMounts"] = [
        {"name": "data", "mountPath": "/data"}
    ]
    start(namespace, pool)
    sandbox = claim(client, namespace, "criu")
    output(sandbox, f"echo kept > note; sudo touch /data/{namespace}")
    in_background(sandbox, f"f = open('/data/{namespace}')")
    sandbox.pause()
    node.wait_for(lambda: not pod_uids(sandbox))
    [held] = Path("/var/lib/volumes").glob(f"*/{namespace}")
    held.unlink()

    with pytest.raises(SandfleetError, match=f"processes could not be restored.*{namespace}"):
        sandbox.resume()

    assert client.get(sandbox.id).state == "paused"
    sandbox.resume(drop_memory=True)
    assert sandbox.run("cat note; pgrep -f 'sleep.999[9]'").stdout == "kept\n"


def test_a_pool_that_cannot_use_criu_has_no_stock_and_says_why(namespace):
    filtered, bare = criu_pool(namespace), criu_pool(namespace)
    filtered["spec"]["template"]["spec"]["securityContext"]["seccompProfile"]["type"] = "RuntimeDefault"
    bare["spec"]["template"]["spec"]["containers"][0]["image"] = images.SANDBOX
    bare["metadata"]["name"] = "bare"
    node.apply(filtered, bare)

    def says(name, words):
        status = node.get("sandboxset", name, "-n", namespace).get("status", {})
        assert words in json.dumps(status.get("conditions")) and not status.get("availableReplicas"), status
        return True

    node.wait_for(lambda: says("criu", "spec.agent.criu needs seccompProfile: {type: Unconfined}"))
    node.wait_for(lambda: says("bare", "the image has no criu"))

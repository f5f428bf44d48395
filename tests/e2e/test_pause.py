"""Pauses in the stock pool, on a real kubelet: of memory, of files, and until traffic comes."""

import urllib.request

from tests.e2e import node, pools
from tests.e2e.pools import claim, output, stock_pool

PREPARE = "echo mine > /tmp/note && sudo sh -c 'echo roots > /etc/note && rm /usr/bin/curl'"
CHECK = "echo $(cat /tmp/note /etc/note) $KEY $(test -e /usr/bin/curl || echo gone)"
PREPARED = "mine roots value gone"
SERVER = "exec python3 -m http.server 8000 --directory /tmp"


def prepared(client, namespace, **options):
    node.apply(stock_pool(namespace, "base"))
    pools.wait_until_full(namespace, "base")
    sandbox = claim(client, namespace, "base", env_vars={"KEY": "value"}, **options)
    output(sandbox, PREPARE)
    return sandbox


def pods_of(sandbox):
    pods = node.get("pods", "-n", sandbox.namespace, "-l", f"sandfleet.io/sandbox-id={sandbox.id}")
    return {pod["metadata"]["name"]: pod["metadata"]["uid"] for pod in pods}


def served_note(sandbox):
    request = urllib.request.Request(sandbox.url_for(8000, "/note"), headers=sandbox.headers)
    with urllib.request.urlopen(request, timeout=90) as answer:
        return answer.read().decode().strip()


def test_a_frozen_sandbox_keeps_its_server_and_wakes_on_traffic(client, namespace):
    sandbox = prepared(client, namespace, auto_resume=True)
    server, pods = sandbox.start(SERVER), pods_of(sandbox)
    node.wait_for(lambda: sandbox.run("exec 3<> /dev/tcp/127.0.0.1/8000").exit_code == 0)

    sandbox.pause()

    assert (sandbox.state, sandbox.pause_mode) == ("paused", "memory")
    [name] = pods
    status = node.kubectl("exec", "-n", namespace, name, "--", "cat", f"/proc/{server.pid}/status")
    assert "T (stopped)" in status
    assert served_note(sandbox) == "mine"
    sandbox.refresh()
    assert (sandbox.state, sandbox.lost, pods_of(sandbox)) == ("running", None, pods)


def test_g12_saved_files_outlast_a_pause_a_restart_of_the_frozen_container_and_the_pod(client, namespace):
    sandbox = prepared(client, namespace)

    def has_lost(what):
        sandbox.refresh()
        return sandbox.state == "paused" and sandbox.lost and sandbox.lost.what == what

    sandbox.pause(mode="files", timeout_seconds=300)
    assert pods_of(sandbox) == {}
    sandbox.resume(timeout_seconds=300)
    assert output(sandbox, CHECK) == PREPARED

    sandbox.pause(timeout_seconds=300)
    [name] = pods_of(sandbox)
    # It returns before the container ends, which would fail the command.
    end_container = "(sleep 1; kill -TERM 1) > /dev/null 2>&1 &"
    node.kubectl("exec", "-n", namespace, name, "--", "sh", "-c", end_container)
    node.wait_for(lambda: has_lost("memory"))
    sandbox.resume(timeout_seconds=300)
    assert output(sandbox, CHECK) == PREPARED

    output(sandbox, "echo later > /tmp/note")
    node.kubectl("delete", "pod", "-n", namespace, *pods_of(sandbox))
    node.wait_for(lambda: has_lost("changes"))
    sandbox.resume(timeout_seconds=300)
    assert output(sandbox, CHECK) == PREPARED

    sandbox.release()
    node.wait_for(lambda: node.get("checkpoints", "-n", namespace) == [])

"""kubectl's logs, exec, attach and port-forward, through the hub to a Pod in a member."""

import asyncio
import contextlib
import fcntl
import os
import pty
import random
import ssl
import struct
import termios
from asyncio.subprocess import PIPE
from datetime import UTC, datetime, timedelta
from pathlib import Path

import aiohttp
import pytest
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from sandfleet.devstack.cluster import KUBELET_CLIENT, Cluster
from sandfleet.devstack.state import State
from sandfleet.kube import HUB, Kube
from sandfleet.kube.resource import CLUSTER_ROLES, NODES, PODS
from sandfleet.kube.tls import tls_context
from sandfleet.kubelet_api.certificate import SIGNING_REQUESTS, SignedCertificate
from sandfleet.kubelet_api.tls import ServerTls
from sandfleet.resources.certificates import new_key, pem_of, self_signed
from sandfleet.resources.keys.service_accounts import account_name
from sandfleet.resources.names import SOURCE_ANNOTATION
from sandfleet.runtime.telemetry.readiness import Gate
from tests.support.mirrors import MEMBER, remote_pod
from tests.support.spdy_kubelet import SpdyKubelet
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition, name_of, pod_template

SERVICE = "kubelet-api"
NODE = f"virtual-{MEMBER}"
# The first run fails, and the second prints a further line when it is stopped.
TWO_RUNS = """
test -e ran || { touch ran; echo first run; exit 1; }
printf 'one\\ntwo\\n'; trap 'echo three; exit' TERM; sleep 600 & wait
"""


def kubectl(mirror, *arguments, expect=0):
    return mirror.fleet.run("kubectl", "-n", mirror.namespace, *arguments, expect=expect)


def cluster_of(fleet, name=HUB):
    return Cluster(fleet.stack.directory, State.load(fleet.stack.directory), name)


def port_of(fleet, replica=SERVICE):
    return int(fleet.stack.service_env(replica)["SANDFLEET_LISTEN"].rpartition(":")[2])


async def endpoint(fleet):
    status = (await fleet.kube.get(NODES, "", NODE))["status"]
    return status.get("addresses"), status["daemonEndpoints"]["kubeletEndpoint"]["Port"]


async def wait_until_named(fleet, replica=SERVICE):
    loopback = [{"type": "Hostname", "address": "127.0.0.1"}]
    await eventually_equal(lambda: endpoint(fleet), (loopback, port_of(fleet, replica)))


def signed_by(cluster, subject):
    """A client certificate from the cluster's authority, and its key."""
    authority = x509.load_pem_x509_certificate(cluster.client_certificate.read_bytes())
    key, now, day = new_key(), datetime.now(UTC), timedelta(days=1)
    name = x509.Name.from_rfc4514_string(subject)
    certificate = x509.CertificateBuilder(authority.subject, name, key.public_key(), 1, now - day, now + day)
    signer = serialization.load_pem_private_key(cluster.client_key.read_bytes(), None)
    signed = certificate.sign(signer, hashes.SHA256())
    return signed.public_bytes(serialization.Encoding.PEM), pem_of(key).encode()


def own_of(cluster):
    return cluster.client_certificate.read_bytes(), cluster.client_key.read_bytes()


async def call(fleet, path, identity=(None, None), *, port=None, authority=None, **options):
    tls = tls_context(authority, *identity, insecure=not authority)
    async with fleet.http.get(f"https://127.0.0.1:{port or port_of(fleet)}{path}", ssl=tls, **options) as got:
        return got.status, await got.text()


async def test_logs_come_through_the_hub_and_only_to_its_api_server_and_only_from_the_copy(mirror):
    fleet, hub = mirror.fleet, cluster_of(mirror.fleet)
    await wait_until_named(fleet)
    await mirror.put(PODS, "Pod", "pod", **remote_pod(command=["sh", "-c", TWO_RUNS]))
    await fleet.run_until("one\ntwo\n".__eq__, "kubectl", "-n", mirror.namespace, "logs", "pod")
    assert await kubectl(mirror, "logs", "pod", "--tail=1") == "two\n"
    assert await kubectl(mirror, "logs", "pod", "--previous", "--limit-bytes=5") == "first"
    refused = await kubectl(mirror, "exec", "pod", "--", "true", expect=1)
    assert f"{MEMBER}: " in refused and "serve logs, but not exec" in refused

    path = f"/containerLogs/{mirror.namespace}/pod/main"
    assert await call(fleet, path, own_of(hub)) == (200, "one\ntwo\n")
    token = {"Authorization": f"Bearer {State.load(fleet.stack.directory).admin_tokens[HUB]}"}
    status, why = await call(fleet, path, headers=token)
    assert (status, "only the hub's API server may call" in why) == (403, True)
    status, why = await call(fleet, path, signed_by(hub, "CN=system:node:a,O=system:nodes"))
    assert (status, "'system:node:a' may not create nodes/proxy" in why) == (403, True)
    with pytest.raises(aiohttp.ClientError, match="UNKNOWN_CA"):
        await call(fleet, path, map(str.encode, self_signed(KUBELET_CLIENT)))
    logged = fleet.stack.log_path(SERVICE).read_text()
    assert all(why in logged for why in ("none came", "may not create", "see --client-ca-file"))
    node = await mirror.member.get(NODES, "", f"{MEMBER}-node")
    node_port = node["status"]["daemonEndpoints"]["kubeletEndpoint"]["Port"]
    for stranger in ((None, None), own_of(hub)):
        with pytest.raises(aiohttp.ClientError):
            await call(fleet, f"/containerLogs/{mirror.remote}/pod/main", stranger, port=node_port)

    # The member's own Pod, which even claims to be the copy of an earlier Pod of that name.
    marks = (await mirror.copy(PODS, "pod"))["metadata"]
    source = {SOURCE_ANNOTATION: marks["annotations"][SOURCE_ANNOTATION].replace("/pod/", "/theirs/")}
    theirs = {"name": "theirs", "namespace": mirror.remote, "annotations": source}
    await mirror.member.create(PODS, {"metadata": theirs, **pod_template(command=["sleep", "600"])})
    status, why = await call(fleet, f"/containerLogs/{mirror.namespace}/theirs/main", own_of(hub))
    assert (status, "the hub has no Pod" in why) == (400, True)
    await mirror.put(PODS, "Pod", "theirs", **remote_pod(spec={"nodeName": NODE}))
    assert f"/theirs has no copy in {MEMBER}" in await kubectl(mirror, "logs", "theirs", expect=1)

    [role] = [
        each
        async for each in mirror.member.items(CLUSTER_ROLES)
        if name_of(each).startswith(f"sandfleet-{MEMBER}-") and "pods/log" in str(each["rules"])
    ]
    earlier = [rule for rule in role["rules"] if "pods/log" not in rule["resources"]]
    await mirror.member.patch(CLUSTER_ROLES, "", name_of(role), {"rules": earlier})
    try:
        logs = ("kubectl", "-n", mirror.namespace, "logs", "pod")
        await fleet.run_until(lambda said: "repeat `sandfleet clusters add`" in said, *logs, expect=1)
    finally:
        await mirror.member.patch(CLUSTER_ROLES, "", name_of(role), {"rules": role["rules"]})
    await fleet.run_until(bool, *logs)

    following = await fleet.spawn(*logs, "--follow", "--tail=1")
    assert await following.stdout.readline() == b"two\n"
    await fleet.delete(PODS, "pod")
    assert (await following.stdout.read(), await following.wait()) == (b"three\n", 0)


async def test_exec_attach_and_port_forward_are_carried_with_the_terminals_size(mirror):
    fleet, data = mirror.fleet, random.Random(1).randbytes(3 << 20)
    await wait_until_named(fleet)
    await mirror.run_pod(stdin=True)
    start, remote = ("kubectl", "-n", mirror.namespace), f"{mirror.remote}/pod"
    command = ["sh", "-c", "a b&container=other#%2F\nü", ""]

    async with SpdyKubelet(fleet, MEMBER) as kubelet:
        for websockets in ("true", "false"):
            env = fleet.command_env() | {"KUBECTL_REMOTE_COMMAND_WEBSOCKETS": websockets}
            running = await fleet.spawn(*start, "exec", "-i", "pod", "--", *command, stdin=PIPE, env=env)
            assert (await running.communicate(data), running.returncode) == ((data, b""), 0)
            streams = {"input": ["1"], "output": ["1"], "error": ["1"]}
            assert kubelet.calls.pop() == (f"/exec/{remote}/main", streams | {"command": command})

        attached = await fleet.spawn(*start, "attach", "-iq", "pod", stdin=PIPE)
        assert (await attached.communicate(b"typed"))[0] == b"typed"
        assert kubelet.calls.pop() == (f"/attach/{remote}/main", streams)

        ours, theirs = pty.openpty()
        with os.fdopen(ours, "rb", 0), os.fdopen(theirs, "rb", 0):
            os.set_blocking(ours, False)
            fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", 31, 97, 0, 0))
            shell = await fleet.spawn(*start, "exec", "-it", "pod", "--", "sh", stdin=theirs, stdout=theirs)
            shown = bytearray()

            def shows_the_size():
                with contextlib.suppress(BlockingIOError):
                    shown.extend(os.read(ours, 1000))
                return b'{"Width":97,"Height":31}' in shown

            await eventually(shows_the_size)
            shell.kill()

        forward = await fleet.spawn(*start, "port-forward", "--address=127.0.0.1", "pod", ":8000")
        port = (await forward.stdout.readline()).split()[2].rpartition(b":")[2]
        reader, writer = await asyncio.open_connection("127.0.0.1", int(port))
        writer.write(data)
        assert await reader.readexactly(len(data)) == data
        assert kubelet.calls.pop()[0] == f"/portForward/{remote}"
        writer.close()
        forward.kill()
        await eventually_equal(lambda: fleet.metric(SERVICE, "sandfleet_kubelet_api_open_streams"), 0)


async def test_nodes_follow_the_replicas_and_one_serves_a_signed_certificate_within_its_limits(mirror):
    fleet, hub, second = mirror.fleet, cluster_of(mirror.fleet), f"{SERVICE}-2"
    other_authority = cluster_of(fleet, MEMBER)
    settings = {"serving_certificate": "csr", "max_open": 1, "caller_names": KUBELET_CLIENT}
    await fleet.start(second, wait=False, client_ca_file=other_authority.client_certificate, **settings)
    pod = await mirror.run_pod(command=["sh", "-c", "echo hello; exec sleep 600"])
    assert pod["status"]["hostIP"] == (await mirror.copy(PODS, "pod"))["status"]["hostIP"]
    await wait_until_named(fleet)
    await fleet.stop(SERVICE)
    assert await endpoint(fleet) == (None, 0)

    async def advice():
        waits = [why for status in await fleet.status(SERVICE) for why in status.waiting_for]
        return next((why.rpartition(": ")[2] for why in waits if "needs approval" in why), None)

    await fleet.run(*(approve := (await eventually(advice)).split()))
    await wait_until_named(fleet, second)
    await fleet.kube.call("DELETE", SIGNING_REQUESTS.path("", approve[-1]))

    path, port = f"/containerLogs/{mirror.namespace}/pod/main", port_of(fleet, second)
    trusting = {"port": port, "authority": hub.certificate.read_bytes()}
    await eventually_equal(lambda: call(fleet, path, own_of(other_authority), **trusting), (200, "hello\n"))
    status, why = await call(fleet, path, signed_by(other_authority, "CN=b,O=system:masters"), **trusting)
    assert (status, "--caller-names" in why) == (403, True)
    assert "unknown certificate authority" in await kubectl(mirror, "logs", "pod", expect=1)

    tls = tls_context(None, *own_of(other_authority), insecure=True)
    async with fleet.http.get(f"https://127.0.0.1:{port}{path}?follow=true", ssl=tls) as held:
        assert await held.content.readline() == b"hello\n"
        status, why = await call(fleet, path, own_of(other_authority), **trusting)
        assert (status, "--max-open" in why) == (429, True)
    await eventually_equal(lambda: call(fleet, path, own_of(other_authority), **trusting), (200, "hello\n"))

    # As when Helm disables the service, which then has no right left to withdraw its address.
    await fleet.stop(second)
    left = {"status": {"addresses": [{"type": "Hostname", "address": "127.0.0.1"}]}}
    await fleet.kube.patch(NODES, "", NODE, left, subresource="status")
    await fleet.restart("reflector", has_kubelet_api=False)
    await eventually_equal(lambda: endpoint(fleet), (None, 0))
    await fleet.restart("reflector")
    await fleet.start(SERVICE)
    await wait_until_named(fleet)


async def test_with_the_manuals_rules_it_approves_its_own_certificate(fleet):
    manual = (Path(__file__).parents[2] / "docs" / "reference" / "kubelet-api.md").read_text()
    rules = yaml.safe_load(manual.split("```yaml")[1].split("```")[0])["services"][SERVICE]["extraRules"]
    name, gate = account_name(SERVICE), Gate("its certificate")
    declared = (await fleet.kube.get(CLUSTER_ROLES, "", name))["rules"]
    await fleet.kube.patch(CLUSTER_ROLES, "", name, {"rules": declared + rules})
    try:
        async with await Kube.connect(fleet.stack.service_env(SERVICE)["SANDFLEET_KUBECONFIG"]) as hub:
            obtaining = SignedCertificate(hub, "::1", ServerTls(ssl.PROTOCOL_TLS_SERVER), gate).obtain()
            await asyncio.wait_for(obtaining, 60)
    finally:
        await fleet.kube.patch(CLUSTER_ROLES, "", name, {"rules": declared})
        requests = await fleet.kube.call("DELETE", SIGNING_REQUESTS.path())
    [request] = requests["items"]
    assert (gate.waiting_for, condition(request, "Approved")["reason"]) == (None, "GrantedByAdministrator")

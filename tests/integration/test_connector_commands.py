"""How `sandfleet clusters` gives a member a connector, and looks after its credential."""

import asyncio
import base64
import socket
from dataclasses import replace

import aiohttp
import pytest
import yaml

from sandfleet.devstack.services import CONNECTOR_SERVER, link_address, proxy_address
from sandfleet.devstack.state import State
from sandfleet.kube import Denied, Kube, KubeError
from sandfleet.kube.resource import CONFIG_MAPS, NAMESPACES, PODS, VOLUMES
from sandfleet.resources.fleet.connections import read_connection
from sandfleet.resources.fleet.connector import Enrolment
from sandfleet.resources.names import SYSTEM_NAMESPACE
from sandfleet.resources.registration import (
    RegistrationError,
    Request,
    register_by_manifest,
    wait_for_conditions,
)
from sandfleet.resources.registration.contexts import cluster_id
from tests.support.connector_pod import ConnectorPod, keep_pods_out
from tests.support.guest import ARN
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


@pytest.fixture
async def server(fleet):
    """The options with which a member gets a connector to the stack's connector-server."""
    await asyncio.to_thread(fleet.stack.start, CONNECTOR_SERVER)
    state = State.load(fleet.stack.directory)
    yield (
        "--connector",
        link_address(state),
        "--connector-proxy",
        proxy_address(state),
        "--connector-image",
        "s:1",
    )
    await asyncio.to_thread(fleet.stack.stop, CONNECTOR_SERVER)


async def enrolment(guest):
    return Enrolment.read((await guest.pedia_cluster())["metadata"]["annotations"])


async def files_in(guest, secret):
    data = (await secret.read(guest.member))["data"]
    return {name: base64.b64decode(value).decode() for name, value in data.items()}


async def test_a_connector_is_installed_with_least_rights_kept_by_a_repeat_and_taken_away(guest, closed_port):
    connector = guest.connector
    await keep_pods_out(guest.member)
    with pytest.raises(RegistrationError, match="no Deployment sandfleet-system/sandfleet-connector-server"):
        await guest.register(connector=closed_port)
    assert await guest.in_member() == []

    await guest.register()
    await guest.register(connector=closed_port, connector_image="sandfleet:1", connector_proxy=closed_port)
    files, deployment = await files_in(guest, connector.secret), await connector.deployment.read(guest.member)
    assert (await enrolment(guest)).certificates == (files["tls.crt"],)
    in_hub = str(
        [await guest.pedia_cluster(), *map(base64.b64decode, (await guest.secret())["data"].values())]
    )
    assert files["tls.key"].splitlines()[1] not in in_hub

    name = connector.service_account.name
    await eventually_equal(lambda: guest.may("watch", "pods", account=name), True)
    assert not await guest.may("list", "namespaces", account=name)
    restricted = {
        "metadata": {"name": guest.name, "labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    }
    namespace = await guest.member.create(NAMESPACES, restricted)
    await guest.member.create(
        connector.service_account.resource, {"metadata": {"namespace": guest.name, "name": name}}
    )
    pod = {"metadata": {"name": "connector"}, "spec": deployment["spec"]["template"]["spec"]}
    await guest.member.call("POST", PODS.path(guest.name), pod, query={"dryRun": "All"})
    await guest.member.delete(NAMESPACES, "", guest.name, uid=namespace["metadata"]["uid"])

    before = await enrolment(guest), (await guest.secret())["data"]
    printed = await guest.command("add", "--context", ARN, "--name", guest.name, "--timeout", "1s", expect=1)
    assert f"Waiting for the connector to start and to reach {closed_port}" in printed
    assert f"{guest.name} is registered, but after" in printed
    await eventually(lambda: connector.why_not_running(guest.member))
    assert "exceeded quota" in await connector.why_not_running(guest.member)
    assert (await enrolment(guest), (await guest.secret())["data"]) == before
    assert await files_in(guest, connector.secret) == files
    assert (await connector.deployment.read(guest.member))["spec"] == deployment["spec"]
    # All members behind connectors have the same address, which must not pass for a rebuilt cluster.
    with pytest.raises(RegistrationError, match="already the name of another cluster"):
        await guest.register(context="member-1")
    wrong = await guest.command("rotate-connector", guest.name, "--context", "member-1", expect=1)
    assert "is not the cluster that was added" in wrong

    await guest.register(no_connector=True)
    assert await enrolment(guest) is None
    assert len(await guest.in_member()) == len(guest.account.objects)
    await wait_for_conditions(guest.fleet.kube, guest.name, ["Ready"], 60)
    assert "has no connector" in await guest.command("revoke-connector", guest.name, expect=1)


async def apply_printed(guest, *arguments):
    """As the file's first line says to. Returns its objects."""
    text, _ = await guest.fleet.outputs("sandfleet", "clusters", *arguments, "--print-manifest")
    path = guest.kubeconfig.with_name("manifest.yaml")
    path.write_text(text)
    command = text.splitlines()[0].partition(":")[2].replace("FILE", str(path)).split()
    await guest.fleet.run(*command, "--context", "member-2")
    return list(yaml.safe_load_all(text))


async def stored_connection(guest):
    return (await read_connection(guest.fleet.kube, SYSTEM_NAMESPACE, await guest.pedia_cluster()))[0]


async def check_the_relay(guest):
    connection = await stored_connection(guest)
    credentials = connection.credentials()
    async with Kube(credentials, None, "test") as kube:
        large = {"metadata": {"namespace": "default", "name": guest.name}, "data": {"text": "x" * 500_000}}
        created = await kube.create(CONFIG_MAPS, large)
        assert (await kube.get(CONFIG_MAPS, "default", guest.name))["data"] == large["data"]
        await kube.delete(CONFIG_MAPS, "default", guest.name, uid=created["metadata"]["uid"])
        with pytest.raises(Denied, match=guest.connector.service_account.name):
            await kube.get(VOLUMES, "", "any")
    async with Kube(replace(connection, token=b"another").credentials(), None, "test") as kube:
        with pytest.raises(KubeError) as refusal:
            await kube.get(NAMESPACES, "", "default")
        assert refusal.value.status == 401
    # An upgraded connection, as for exec, carries bytes both ways.
    async with guest.fleet.http.ws_connect(
        f"{credentials.server}/api/v1/namespaces?watch=1&resourceVersion=0&fieldSelector=metadata.name=default",
        headers=credentials.headers,
        ssl=credentials.tls,
        proxy=credentials.proxy,
        origin=credentials.server,
        autoping=False,
    ) as watch:
        assert (await watch.receive_json())["type"] == "ADDED"
        await watch.ping(b"there")
        assert (await watch.receive())[:2] == (aiohttp.WSMsgType.PONG, b"there")


async def test_a_manifest_links_a_member_whose_credentials_are_then_rotated_and_revoked(server, guest):
    hub, name, pod = guest.fleet.kube, guest.name, ConnectorPod(guest)
    await keep_pods_out(guest.member)
    with pytest.raises(
        RegistrationError, match="already the name of a cluster that was added with --context"
    ):
        await register_by_manifest(hub, Request(name="member-1", connector=server[1], connector_image="s:1"))

    add = "add", "--name", name, "--resources", "ns"
    first = await apply_printed(guest, *add, "--open-to", "nobody", *server)
    in_the_hub = await pod.start(hub_id=await cluster_id(guest.member))
    assert await in_the_hub.wait() == 1
    assert "this cluster is the hub itself" in pod.log.read_text()
    process = await pod.start()
    await wait_for_conditions(hub, name, ["Ready", "ResourcesSynced"], 60)
    await check_the_relay(guest)
    again = await register_by_manifest(hub, Request(name=name, resources="ns"))
    assert again.objects == [obj for obj in first if "ca.crt" not in obj.get("data", {})] != first

    linked, [old] = (
        condition(await guest.pedia_cluster(), "ConnectorLinked"),
        (await enrolment(guest)).certificates,
    )
    assert f"rotate-connector {name}" in await guest.command("rotate-connector-server")
    await apply_printed(guest, "rotate-connector", name)
    new = (await files_in(guest, guest.connector.secret))["tls.crt"]
    assert (await enrolment(guest)).certificates == (old, new)
    assert "would lose their links" in await guest.command("rotate-connector-server", "--finish", expect=1)
    await pod.mount_secrets()

    async def certificates():
        return (await enrolment(guest)).certificates

    await eventually_equal(certificates, (new,))
    now = condition(await guest.pedia_cluster(), "ConnectorLinked")
    assert (now["status"], now["lastTransitionTime"]) == ("True", linked["lastTransitionTime"])
    await guest.command("rotate-connector-server", "--finish")

    await guest.command("revoke-connector", name)

    async def is_linked():
        return condition(await guest.pedia_cluster(), "ConnectorLinked")["status"]

    await eventually_equal(is_linked, "False")
    process.terminate()

    # With access to the member, the hub gets a token of its own. The connector trusts only the new server.
    with pytest.raises(RegistrationError, match="already the name of another cluster"):
        await guest.register(context="member-1")
    relayed = await stored_connection(guest)
    await guest.register()
    files = await files_in(guest, guest.connector.secret)
    assert files["tls.crt"] != new and files["ca.crt"].count("BEGIN") == 1
    assert (await stored_connection(guest)).proxy != relayed.proxy
    await pod.start()
    assert f"{name} is Ready" in await guest.command("add", "--context", ARN, *add[1:])

    rotation = asyncio.create_task(guest.command("rotate-connector", name, "--context", ARN))

    async def is_rotated():
        return await files_in(guest, guest.connector.secret) != files

    await eventually(is_rotated)
    await pod.mount_secrets()
    assert "The old credential no longer works" in await rotation

    assert "only the hub's services can use its connector" in await guest.command("remove", name, expect=1)
    await guest.command("remove", name, "--context", ARN)
    assert await guest.in_member() == []
    assert "Traceback" not in pod.log.read_text()

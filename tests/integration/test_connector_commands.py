"""How `sandfleet clusters` gives a member a connector, and looks after its credential."""

import base64
import socket

import pytest

from sandfleet.kube.resource import NAMESPACES, PODS
from sandfleet.resources.fleet.connector import Enrolment
from sandfleet.resources.registration import RegistrationError, wait_for_conditions
from tests.support.guest import ARN
from tests.support.waiting import eventually_equal


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{reserved.getsockname()[1]}"


async def enrolment(guest):
    return Enrolment.read((await guest.pedia_cluster())["metadata"]["annotations"])


async def files_in(guest, secret):
    data = (await secret.read(guest.member))["data"]
    return {name: base64.b64decode(value).decode() for name, value in data.items()}


async def test_a_connector_is_installed_with_least_rights_kept_by_a_repeat_and_taken_away(guest, closed_port):
    connector = guest.connector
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

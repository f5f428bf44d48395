"""`sandfleet clusters`, against real members. Tests register member-2 again, under a name of their own."""

import base64
import json

import pytest

from sandfleet.kube import Denied, Kube, Resource
from sandfleet.kube.resource import NAMESPACES, PODS, SECRETS
from sandfleet.resources.fleet.offloading import DESTINATION_LABEL, ORIGIN_LABEL
from sandfleet.resources.names import OFFLOADINGS, PEDIA_CLUSTERS, SYSTEM_NAMESPACE
from sandfleet.resources.registration import (
    RegistrationError,
    unregister,
    wait_for_conditions,
)
from sandfleet.resources.registration.contexts import cluster_id
from tests.support.guest import ARN
from tests.support.mirrors import Mirror, uid_of
from tests.support.waiting import eventually_equal
from tests.support.world import FLEET_MEMBERS, condition


async def test_the_stack_comes_up_with_its_members_synced(fleet):
    for name in FLEET_MEMBERS:
        cluster = await fleet.kube.get(PEDIA_CLUSTERS, "", name)
        assert condition(cluster, "ResourcesSynced")["status"] == "True"
        assert {"group": "agents.kruise.io", "resources": ["*"]} in cluster["spec"]["syncResources"]
    watcher = fleet.stack.service_env("watcher")["SANDFLEET_KUBECONFIG"]
    async with await Kube.connect(watcher) as kube:
        assert [job async for job in kube.items(Resource("batch", "v1", "cronjobs"), fleet.namespace)] == []


async def test_a_cluster_is_added_through_an_exec_plugin_listed_and_removed(guest, tmp_path):
    own_token = guest.user.pop("token")
    version = "client.authentication.k8s.io/v1"
    answer = {"apiVersion": version, "kind": "ExecCredential", "status": {"token": own_token}}
    guest.user["exec"] = {"apiVersion": version, "command": "echo", "args": [json.dumps(answer)]}

    printed = await guest.command(
        "add", "--context", ARN, "--name", guest.name, "--resources", "po,Deployment"
    )
    assert f"{guest.name} is Ready" in printed
    cluster, secret = await guest.pedia_cluster(), await guest.secret()
    assert cluster["spec"]["syncResources"] == [
        {"group": "", "resources": ["pods"]},
        {"group": "apps", "resources": ["deployments"]},
    ]
    assert cluster["spec"].keys() == {"apiserver", "authenticationFrom", "syncResources"}
    assert [owner["uid"] for owner in secret["metadata"]["ownerReferences"]] == [cluster["metadata"]["uid"]]

    token = base64.b64decode(secret["data"]["token"]).decode()
    as_account = tmp_path / "account"
    as_account.write_text(guest.fleet.stack.kubeconfig.read_text().replace(own_token, token))
    async with await Kube.connect(str(as_account), "member-2") as kube:
        assert await kube.get(PODS, "default", "absent") is None
        with pytest.raises(Denied):
            await kube.get(SECRETS, SYSTEM_NAMESPACE, guest.account.name)
    assert await guest.may("list", "customresourcedefinitions", "apiextensions.k8s.io")
    assert not await guest.may("delete", "pods")
    assert not await guest.may("list", "statefulsets", "apps")

    await wait_for_conditions(guest.fleet.kube, guest.name, ["ResourcesSynced"], 60)
    listed = await guest.command("list", "-o", "json")
    [summary] = [entry for entry in json.loads(listed)["clusters"] if entry["name"] == guest.name]
    assert summary.items() >= {"ready": True, "resources": 2, "resourcesSynced": 2}.items()
    assert (summary["apiserver"], summary.get("problem")) == (guest.cluster["server"], None)
    assert not any(credential in printed + listed for credential in (token, own_token))

    assert (
        f"ClusterRole {guest.account.name}"
        in (await guest.command("remove", guest.name)).partition("Left")[2]
    )
    assert (await guest.pedia_cluster(), await guest.secret()) == (None, None)
    assert len(await guest.in_member()) == 4
    await guest.command("remove", guest.name, "--context", ARN)
    assert await guest.in_member() == []


async def test_a_repeat_changes_nothing_and_rights_follow_the_latest_request(guest):
    async def written():
        generation = (await guest.pedia_cluster())["metadata"]["generation"]
        # The member labels a token's Secret when the token is used, so its version moves by itself.
        in_member = [obj.get("data") or obj["metadata"]["resourceVersion"] for obj in await guest.in_member()]
        return generation, await guest.secret(), in_member

    await guest.register()
    first = await written()
    await guest.register()
    assert await written() == first

    assert (await guest.register(all_custom_resources=True)).reads_everything
    await eventually_equal(lambda: guest.may("watch", "widgets", "defined.later"), True)
    assert await guest.may("get", "secrets")
    assert not await guest.may("get", "nodes", subresource="proxy")
    assert not await guest.may("get", "pods", subresource="exec")

    await guest.register()
    await eventually_equal(lambda: guest.may("list", "secrets"), False)
    assert "syncAllCustomResources" not in (await guest.pedia_cluster())["spec"]


async def test_a_server_name_travels_in_an_inline_kubeconfig(guest):
    await guest.register()
    guest.cluster["tls-server-name"] = "localhost"
    await guest.register()
    assert (await guest.secret())["data"].keys() == {"kubeconfig"}
    assert (await guest.pedia_cluster())["spec"]["authenticationFrom"].keys() == {"kubeconfig"}
    await wait_for_conditions(guest.fleet.kube, guest.name, ["Ready"], 60)


async def test_skipping_verification_is_passed_on_with_a_warning(guest):
    del guest.cluster["certificate-authority"]
    guest.cluster["insecure-skip-tls-verify"] = True
    printed = await guest.command("add", "--context", ARN, "--name", guest.name, "--resources", "ns")
    assert "warning: the context has insecure-skip-tls-verify" in printed
    assert (await guest.pedia_cluster())["spec"]["insecureSkipTLSVerify"] is True


async def test_a_member_that_the_hub_cannot_verify_fails_with_the_cause(guest):
    [hub_url] = [entry["cluster"]["server"] for entry in guest.config["clusters"] if entry["name"] == "hub"]
    await guest.register(server=hub_url)

    async def names_the_cause():
        with pytest.raises(RegistrationError, match="is registered, but") as failure:
            await wait_for_conditions(guest.fleet.kube, guest.name, ["Ready"], 0)
        return "certificate" in str(failure.value)

    await eventually_equal(names_the_cause, True)
    table = await guest.command("list")
    [row] = [line for line in table.splitlines() if line.startswith(guest.name)]
    assert row.split()[1] == "False"
    assert "certificate" in row


async def test_mistakes_are_refused_before_anything_is_written(guest):
    for mistake, answer in [
        ({"name": None}, "must be of a-z.*--name"),
        ({"name": "hub"}, "reserved.*--name"),
        ({"name": "x" * 64}, "longer than 63.*--name"),
        ({"name": "member-1"}, "already the name of another cluster"),
        ({"context": "hub"}, "is the hub itself"),
        ({"context": "membr-2"}, "no context 'membr-2'; did you mean member-2"),
        ({"resources": "pods,deploymnets.apps"}, "did you mean deployments.apps"),
        ({"resources": "*.bacth"}, r"did you mean \*\.batch"),
        ({"resources": "tokenreviews"}, "cannot be listed and watched"),
        ({"resources": "pods/log"}, "must be like pods"),
        ({"resources": ","}, "names nothing"),
        ({"server": "http://127.0.0.1"}, "must be like https"),
        ({"system_namespace": "absent"}, 'in the hub: namespaces "absent" not found'),
    ]:
        with pytest.raises(RegistrationError, match=answer):
            await guest.register(**mistake)
    assert (await guest.pedia_cluster(), await guest.secret(), await guest.in_member()) == (None, None, [])

    with pytest.raises(RegistrationError, match="did you mean member-1"):
        await unregister(guest.fleet.kube, "membr-1", seconds=60, confirm=pytest.fail)
    with pytest.raises(RegistrationError, match="not the cluster that was added as member-1"):
        await unregister(
            guest.fleet.kube,
            "member-1",
            seconds=60,
            confirm=pytest.fail,
            context=ARN,
            kubeconfig=guest.saved(),
        )


async def test_g8_a_malformed_kubeconfig_is_not_quoted(guest):
    guest.config["users"] = [{"name": "member-2", "token": "misplaced-credential"}]
    with pytest.raises(RegistrationError, match="Expected key user") as failure:
        await guest.register()
    assert "misplaced-credential" not in str(failure.value)


async def test_g9_an_object_of_the_same_name_is_neither_changed_nor_removed(guest):
    role = guest.account.objects[1]
    theirs = await guest.member.create(role.resource, {"metadata": {"name": role.name}})
    with pytest.raises(RegistrationError, match=f"ClusterRole {role.name} exists"):
        await guest.register()
    assert await guest.account.delete(guest.member) == []
    assert (await guest.in_member(), await guest.pedia_cluster()) == ([theirs], None)
    await guest.member.delete(role.resource, "", role.name, uid=theirs["metadata"]["uid"])


async def test_adding_a_member_again_keeps_the_mirrors_that_were_left(guest):
    fleet, hub_id = guest.fleet, await cluster_id(guest.fleet.kube)
    marks = {
        "labels": {ORIGIN_LABEL: hub_id, DESTINATION_LABEL: guest.name},
        "annotations": {"sandfleet.io/source": f"namespace/{fleet.namespace}/{fleet.namespace}/"},
    }
    left = await guest.member.create(NAMESPACES, {"metadata": {"name": fleet.namespace, **marks}})

    async with Mirror(fleet) as offloaded:
        in_europe = {"key": "region", "operator": "In", "values": ["eu"]}
        await offloaded.apply_offloading(
            namespaceMappingStrategy="EnforceSameName",
            clusterSelector={"nodeSelectorTerms": [{"matchExpressions": [in_europe]}]},
        )
        await guest.command("add", "--context", ARN, "--name", guest.name, "--open-to", fleet.namespace)
        await offloaded.wait_for_event("offloading", "MirrorKept", guest.name)

        await fleet.kube.patch(PEDIA_CLUSTERS, "", guest.name, {"metadata": {"labels": {"region": "eu"}}})
        await offloaded.wait_for_phase("Ready")
        assert uid_of(await guest.member.get(NAMESPACES, "", fleet.namespace)) == uid_of(left)
    await fleet.wait_until_gone(OFFLOADINGS, "offloading")


async def test_opening_and_hosting_add_rights_and_last_until_they_are_undone(guest):
    async def state():
        meta = (await guest.pedia_cluster())["metadata"]
        rights = await guest.may("create", "pods"), await guest.may("create", "sandboxes", "agents.kruise.io")
        return (
            meta["annotations"].get("sandfleet.io/open-to"),
            meta["labels"].get("sandfleet.io/sandboxes"),
            *rights,
        )

    await guest.register()
    assert await state() == (None, None, False, False)
    await guest.register(open_to="nobody-*, none")
    await eventually_equal(state, ("nobody-*,none", None, True, False))
    await guest.register(sandboxes=True)
    await guest.register()
    await eventually_equal(state, ("nobody-*,none", "true", True, True))
    await guest.register(sandboxes=False, open_to="-")
    assert await state() == ("-", "false", True, True)
    with pytest.raises(RegistrationError, match="'Team' must be a namespace"):
        await guest.register(open_to="Team")
    assert "did you mean member-1" in await guest.command("cordon", "member1", expect=1)

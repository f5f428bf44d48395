"""PediaClusters and the inventory, from a member's API server to kubectl."""

import asyncio
import contextlib
import json
import shutil
import signal

from sandfleet.bus.streams import purge, stream_info
from sandfleet.kube import Resource
from sandfleet.kube.resource import CRDS, PODS, SECRETS
from sandfleet.resources.names import PEDIA_CLUSTERS, SYNC_RESOURCES
from tests.support.clusters import b64, resource_states
from tests.support.inventories import wipe
from tests.support.stream_contents import all_stored
from tests.support.waiting import eventually, eventually_equal
from tests.support.world import condition, pod_template

SEARCH = ("kubectl", "--context", "search")


async def test_kubectl_lists_the_whole_fleet_with_a_cluster_column(fleet, clusters):
    pod = {"apiVersion": "v1", "kind": "Pod", **pod_template()}
    for name, kube in {"hub": fleet.kube, **fleet.members}.items():
        await eventually(
            lambda kube=kube: kube.get(Resource("", "v1", "serviceaccounts"), fleet.namespace, "default")
        )
        await kube.apply(PODS, pod | {"metadata": {"namespace": fleet.namespace, "name": f"in-{name}"}})

    async def rows():
        heading, *lines = (await fleet.run(*SEARCH, "get", "pods", "-A")).splitlines() or [""]
        found = [dict(zip(heading.split(), line.split(), strict=True)) for line in lines]
        return sorted(
            (r["CLUSTER"], r["NAME"], r["STATUS"]) for r in found if r["NAMESPACE"] == fleet.namespace
        )

    await eventually_equal(
        rows, [(name, f"in-{name}", "Running") for name in ("hub", "member-1", "member-2")]
    )
    table = await fleet.run("kubectl", "get", "pediacluster", "member-1", "-o", "wide", "--no-headers")
    name, ready, version, _, *reasons = table.split()
    assert (name, ready, version[:3], reasons) == (
        "member-1",
        "True",
        "v1.",
        ["Validated", "Running", "Healthy"],
    )


async def test_an_open_watch_shows_a_member_join_and_leave_while_another_is_dead(fleet, clusters):
    await clusters.put("first")
    await clusters.wait_until_found({"first": "1"}, "member-1")
    watch = ("get", "configmaps", "-A", "-w", "--output-watch-events", "--no-headers")
    mine = f"--field-selector=metadata.namespace={fleet.namespace},data.value"
    kubectl = await fleet.spawn(*SEARCH, *watch, mine)

    async def next_row():
        event, _, cluster, name, *_ = (await asyncio.wait_for(kubectl.stdout.readline(), 60)).decode().split()
        return event, cluster, name

    assert await next_row() == ("ADDED", "member-1", "first")
    fleet.signal("member-2-apiserver", signal.SIGSTOP)
    await clusters.put("first", value="2")
    assert await next_row() == ("MODIFIED", "member-1", "first")
    fleet.signal("member-2-apiserver", signal.SIGCONT)
    await clusters.apply()
    assert await next_row() == ("ADDED", clusters.name, "first")
    await fleet.kube.call("DELETE", PEDIA_CLUSTERS.path("", clusters.name))
    assert await next_row() == ("DELETED", clusters.name, "first")


async def test_g10_with_1200_objects_one_member_is_cut_off_and_restored(fleet, clusters):
    names = [f"map-{number:04}" for number in range(600)]
    await asyncio.gather(*(clusters.put(*names, member=member) for member in fleet.members))
    get = (
        *SEARCH,
        "get",
        "configmaps",
        "-n",
        fleet.namespace,
        "--field-selector",
        "data.value",
        "--no-headers",
    )

    async def listed():
        process = await fleet.spawn(*get)
        out, err = await process.communicate()
        return [tuple(line.split()[:2]) for line in out.decode().splitlines()], err.decode()

    everything = [(member, name) for member in fleet.members for name in names]
    await eventually_equal(listed, (everything, ""))

    fleet.signal("member-2-apiserver", signal.SIGSTOP)
    await clusters.put("meanwhile")
    await clusters.wait_until_found(dict.fromkeys([*names, "meanwhile"], "1"), "member-1")
    await clusters.wait_for("ClusterHealthy", "NotReachable", "member-2")

    rows, warnings = await eventually(lambda: _with_warning(listed()))
    assert (set(rows), "member-2" in warnings, "member-1" in warnings) == (
        {*everything, ("member-1", "meanwhile")},
        True,
        False,
    )

    async def paused_state():
        state = resource_states(await clusters.get("member-2"))["configmaps", "v1"]
        return state["status"], state.get("reason"), state["lagSeconds"] >= 5

    await eventually_equal(paused_state, ("Stop", "Pause", True))
    assert await fleet.metric("cluster-synchro", "sandfleet_cluster_ready", cluster="member-2") == 0
    assert await fleet.metric("cluster-synchro", "sandfleet_inventory_lag_seconds", cluster="member-2") >= 5

    fleet.signal("member-2-apiserver", signal.SIGCONT)
    await clusters.drop("meanwhile")
    await clusters.drop(names[-1], "member-2")

    await eventually_equal(listed, (everything[:-1], ""))

    async def lag():
        return resource_states(await clusters.synced("member-2"))["configmaps", "v1"]["lagSeconds"]

    await eventually_equal(lag, 0)
    tail = await fleet.run("sandfleet", "tail", "--since", "10m", "--cluster", "member-2")
    assert "cluster_ready" in tail.rpartition("cluster_not_ready")[2]
    assert "no answer in time" in tail


async def _with_warning(listing):
    rows, warnings = await listing
    return warnings and (rows, warnings)


async def test_credentials_come_inline_or_from_a_secret_and_tls_is_verified_unless_turned_off(
    fleet, clusters
):
    server, authority, token = clusters.access()
    await clusters.apply_secret(ca=authority, token=token + "\n", config=clusters.kubeconfig())

    def secret(key):
        return {"name": clusters.name, "key": key}

    ways = {
        "kubeconfig": {},
        "fields": {
            "kubeconfig": "",
            "certData": "",
            "apiserver": server,
            "caData": b64(authority),
            "tokenData": b64(token),
        },
        "secret-fields": {
            "apiserver": server,
            "authenticationFrom": {"ca": secret("ca"), "token": secret("token")},
        },
        "secret-kubeconfig": {"authenticationFrom": {"kubeconfig": secret("config")}},
        "insecure": {"apiserver": server, "tokenData": b64(token), "insecureSkipTLSVerify": True},
    }
    for name, spec in ways.items():
        await clusters.apply(name, **spec)
    await clusters.apply("no.authority", apiserver=server, tokenData=b64(token))

    for name in ways:
        cluster = await clusters.synced(name)
        assert cluster["metadata"]["finalizers"] == ["clusterpedia.io/cluster-synchro-controller"]
        assert (cluster["status"]["apiserver"], cluster["status"]["version"][:3]) == (server, "v1.")
    await clusters.wait_for("SynchroRunning", "InitialFailed", "no.authority", "certificate verify failed")

    async def retried():
        return [
            r.attempts
            for s in await fleet.status("cluster-synchro")
            for r in s.retries
            if r.key[2] == "no.authority"
        ]

    await eventually(retried)


async def test_bad_configuration_shows_in_a_condition_and_runs_and_leaks_nothing(fleet, clusters, tmp_path):
    ran, (server, _, token) = tmp_path / "ran", clusters.access()
    cases = {
        "exec": (
            {"kubeconfig": b64(clusters.kubeconfig(exec={"command": "touch", "args": [str(ran)]}))},
            "exec",
        ),
        "file": ({"kubeconfig": b64(clusters.kubeconfig(tokenFile=str(tmp_path / "token")))}, "tokenFile"),
        "garbled": ({"kubeconfig": b64(f"token: {token}\n\t: [")}, "not YAML at line 2"),
        "no-secret": (
            {"authenticationFrom": {"kubeconfig": {"name": "none", "key": "a"}}},
            "no Secret 'none'",
        ),
        "password": ({"apiserver": server.replace("//", f"//me:{token}@"), "tokenData": b64("a")}, "no user"),
        "hub": ({}, "no member may be named hub"),
    }
    for name, (spec, _) in cases.items():
        await clusters.apply(name, **spec)

    for name, (_, cause) in cases.items():
        cluster = await clusters.wait_for("Validated", "InvalidConfig", name, cause)
        assert condition(cluster)["message"].startswith("Validated is InvalidConfig: ")
        assert token not in json.dumps(cluster["status"])
        if name != "hub":  # An event under that name would speak of the real one.
            await clusters.wait_for_event("cluster_not_ready", "InvalidConfig", name)
    assert not ran.exists()
    await fleet.kube.call("DELETE", PEDIA_CLUSTERS.path("", "hub"))
    await clusters.apply()
    await clusters.synced()
    assert (await clusters.has_stream("hub"), await clusters.found("hub")) == (True, {})
    await assert_nowhere(fleet, token, b64(token), b64(clusters.kubeconfig()))


async def assert_nowhere(fleet, *secrets):
    """G8, in NATS's storage, the database's and the logs."""
    directory, in_nats = fleet.stack.directory, await all_stored(fleet.bus)
    assert not [secret for secret in secrets if secret in in_nats]
    files = [p for part in ("inventory", "postgres", "logs") for p in (directory / part).rglob("*")]
    for file in files:
        with contextlib.suppress(FileNotFoundError, IsADirectoryError):
            content = file.read_bytes()
            assert not [secret for secret in secrets if secret.encode() in content], file


async def test_g8_a_secret_is_stored_without_its_data(fleet, clusters):
    value, meta = "a-value-that-must-not-travel", {"namespace": fleet.namespace, "name": "password"}
    last_applied = {"annotations": {"kubectl.kubernetes.io/last-applied-configuration": b64(value)}}
    await fleet.members["member-1"].create(
        SECRETS, {"metadata": meta | last_applied, "data": {"a": b64(value)}}
    )

    async def stored():
        return (await clusters.search.call("GET", SECRETS.path(fleet.namespace)))["items"]

    [secret] = await eventually(stored)
    assert ("data" in secret, secret["metadata"]["annotations"]["sandfleet.io/partial"]) == (False, "true")
    await assert_nowhere(fleet, value, b64(value))


async def test_changed_credentials_rebuild_the_connection_and_bad_ones_keep_the_rows(fleet, clusters):
    await clusters.put("in-one")
    await clusters.put("in-two", member="member-2")
    await clusters.apply_secret(config=clusters.kubeconfig())
    await clusters.apply(authenticationFrom={"kubeconfig": {"name": clusters.name, "key": "config"}})
    await clusters.wait_until_found({"in-one": "1"})

    await clusters.apply_secret(config=clusters.kubeconfig(token="revoked"))
    await clusters.wait_for("ClusterHealthy", "Unhealthy", message="Unauthorized")
    await clusters.wait_for_event("sync_failed", "ResourceWatchFailed")
    await clusters.apply_secret(config="nonsense")
    cluster = await clusters.wait_for("ClusterHealthy", "MonitorStop")

    assert (resource_states(cluster)["configmaps", "v1"]["status"], await clusters.found()) == (
        "Stop",
        {"in-one": "1"},
    )
    await clusters.apply_secret(config=clusters.kubeconfig("member-2"))
    await clusters.wait_until_found({"in-two": "1"})
    await clusters.wait_for_event("cluster_reconnected")


async def test_only_a_list_that_is_whole_and_allowed_purges_and_it_purges_the_stream_too(fleet, clusters):
    await clusters.put("a")
    await clusters.apply_list([{"group": "", "resources": ["ConfigMap"], "eventsInvolvedResources": ["*"]}])
    inline = [{"group": "", "resources": ["namespaces", "deploymnets", "bindings"]}]
    await clusters.apply(syncResources=inline, syncResourcesRefName=clusters.name)
    cluster = await clusters.wait_for(
        "ResourcesSynced", "UnknownResources", message='deployments in group "apps"?'
    )
    states = resource_states(cluster)
    assert [states[name, ""]["reason"] for name in ("deploymnets", "bindings")] == [
        "ResourceNotFound",
        "NotWatchable",
    ]
    assert (
        condition(cluster)["status"],
        "eventsInvolved" in condition(cluster, "FieldsIgnored")["message"],
    ) == ("True", True)
    await clusters.wait_for_event("sync_failed", "ResourceNotFound")

    await fleet.kube.call("DELETE", SYNC_RESOURCES.path("", clusters.name))
    await clusters.wait_for("Validated", "InvalidSyncResources", message="does not exist")
    await fleet.restart("cluster-synchro")
    await clusters.put("b")
    await clusters.wait_until_found({"a": "1", "b": "1"})
    await clusters.apply(syncResources=[{"group": "*", "resources": ["*"]}])
    cluster = await clusters.wait_for(
        "Validated", "InvalidSyncResources", message="--allow-sync-all-resources"
    )
    assert set(resource_states(cluster)) == {("configmaps", "v1"), ("namespaces", "v1")}

    await fleet.stop("cluster-synchro")
    assert condition(await clusters.get(), "SynchroRunning")["reason"] == "Shutdown"
    await clusters.apply(syncResources=[{"group": "", "resources": ["namespaces"]}])
    await fleet.start("cluster-synchro")

    assert set(resource_states(await clusters.synced())) == {("namespaces", "v1")}
    assert await clusters.found() in ({}, 404)  # Search reads its catalog again a moment later.
    await clusters.wait_until_found(404)
    stored = await fleet.stored(f"SANDFLEET_OBJECTS_{clusters.name}", f"sandfleet.objects.{clusters.name}.>")
    assert {delivery.subject.split(".")[5] for delivery in stored} == {"namespaces"}
    await clusters.wait_for_event("resource_removed")


async def test_with_the_gate_open_the_wildcard_syncs_everything(fleet, clusters):
    await fleet.restart("cluster-synchro", allow_sync_all_resources=True)
    await clusters.apply(syncResources=[{"group": "*", "resources": ["*"]}])

    states = resource_states(await clusters.synced())

    assert {("clusterroles", "v1"), ("pods", "v1"), ("sandboxes", "v1alpha1")} < set(states)
    assert [version for name, version in states if name == "horizontalpodautoscalers"] == ["v2"]
    assert "system:node" in await fleet.run(*SEARCH, "get", "clusterroles")


async def test_custom_resources_are_followed_as_their_crds_come_and_go(fleet, clusters):
    member, widgets = fleet.members["member-1"], Resource("example.com", "v1", "widgets")
    await clusters.apply(syncResources=[], syncAllCustomResources=True)
    await clusters.synced()
    version = {
        "served": True,
        "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}},
        "additionalPrinterColumns": [{"name": "Colour", "type": "string", "jsonPath": ".spec.colour"}],
    }
    spec = {
        "group": widgets.group,
        "scope": "Cluster",
        "names": {"kind": "Widget", "plural": "widgets", "shortNames": ["wd"]},
        "versions": [version | {"name": name, "storage": name == "v1"} for name in ("v1", "v1beta1")],
    }
    await member.create(CRDS, {"metadata": {"name": str(widgets)}, "spec": spec})

    async def versions():
        return {
            v
            for (name, v), state in resource_states(await clusters.get()).items()
            if name == "widgets" and not state["initialListPhase"]
        }

    await eventually_equal(versions, {"v1", "v1beta1"})
    widget = {"apiVersion": widgets.api_version, "kind": "Widget", "metadata": {"name": "one"}}
    await member.create(widgets, widget | {"spec": {"colour": "teal"}})

    async def table():
        return (await fleet.run(*SEARCH, "get", "widgets")).split()

    await eventually_equal(table, ["CLUSTER", "NAME", "COLOUR", clusters.name, "one", "teal"])
    await member.call("DELETE", CRDS.path("", str(widgets)))
    await eventually_equal(versions, set())
    assert "example.com" not in json.dumps(await clusters.search.call("GET", "/apis"))


async def test_removing_a_cluster_removes_its_rows_and_stream_even_with_the_finalizer_stripped(
    fleet, clusters
):
    await clusters.put("a")
    names = ("orderly", "stripped", "replaced")
    for name in names:
        await clusters.apply(name)
        await clusters.wait_until_found({"a": "1"}, name)

    await fleet.run("kubectl", "delete", "pediacluster", "orderly")

    assert await clusters.has_stream("orderly") is False
    await clusters.wait_until_found(400, "orderly")
    await clusters.wait_for_event("cluster_removed", name="orderly")
    for service in ("cluster-synchro", "watcher"):
        await fleet.kill(service)
    for name in names[1:]:
        await fleet.kube.patch(PEDIA_CLUSTERS, "", name, {"metadata": {"finalizers": None}})
        await fleet.kube.call("DELETE", PEDIA_CLUSTERS.path("", name))
    await clusters.apply("replaced", kubeconfig=b64(clusters.kubeconfig(token="refused")))
    await asyncio.gather(fleet.start("watcher"), fleet.start("cluster-synchro"))

    await clusters.wait_until_found(400, "stripped")
    await eventually_equal(lambda: clusters.has_stream("stripped"), False)
    await clusters.wait_until_found(404, "replaced")
    assert await clusters.found("member-1") == {"a": "1"}


async def test_g7_the_store_converges_after_long_downtime_a_wiped_database_and_a_wiped_stream(
    database_url, fleet, clusters
):
    await asyncio.gather(
        *(fleet.restart(name, database_url=database_url) for name in ("cluster-synchro", "search"))
    )
    await clusters.put("changed", "kept", "first", "second")
    await clusters.wait_until_found(dict.fromkeys(("changed", "kept", "first", "second"), "1"), "member-1")

    await fleet.kill("cluster-synchro")
    await clusters.drop("first")
    await clusters.put("changed", value="2")
    subject = f"sandfleet.objects.member-1.core.v1.configmaps.{fleet.namespace}.first"

    async def has_tombstone():
        return [
            b'"type":"delete"' in d.body for d in await fleet.stored("SANDFLEET_OBJECTS_member-1", subject)
        ]

    await eventually_equal(has_tombstone, [True])
    # As the watcher does after ten minutes.
    await purge(
        fleet.bus,
        "SANDFLEET_OBJECTS_member-1",
        subject,
        (await stream_info(fleet.bus, "SANDFLEET_OBJECTS_member-1")).last_sequence,
    )
    await fleet.start("cluster-synchro", database_url=database_url)
    expected = {"changed": "2", "kept": "1", "second": "1"}
    await clusters.wait_until_found(expected, "member-1")

    await asyncio.to_thread(wipe, database_url)
    await clusters.wait_for_event("sync_failed", "StorageFailed", "member-1")
    await clusters.wait_until_found(expected, "member-1")

    await clusters.synced("member-1")
    await fleet.stop("nats")
    await clusters.drop("second")
    assert await clusters.found("member-1") == expected
    await fleet.start_nats(empty=True)
    await clusters.wait_until_found({"changed": "2", "kept": "1"}, "member-1")


async def test_g7_the_store_follows_a_member_that_is_restored_from_a_backup(fleet, clusters, tmp_path):
    data = fleet.stack.directory / "clusters" / "member-2" / "etcd"
    await clusters.put("changed", "deleted", member="member-2")
    fleet.signal("member-2-etcd", signal.SIGSTOP)
    shutil.copytree(data, tmp_path / "backup")
    fleet.signal("member-2-etcd", signal.SIGCONT)
    await clusters.drop("deleted", "member-2")
    await clusters.put("changed", "added", member="member-2", value="2")
    await clusters.wait_until_found({"changed": "2", "added": "2"}, "member-2")

    await fleet.stop("member-2")
    await clusters.wait_for("ClusterHealthy", "NotReachable", "member-2")
    await fleet.restart("cluster-synchro")
    await clusters.wait_for("SynchroRunning", "Running", "member-2")
    assert await clusters.found("member-2") == {"changed": "2", "added": "2"}
    shutil.rmtree(data)
    shutil.copytree(tmp_path / "backup", data)
    await fleet.start("member-2")

    await clusters.wait_until_found({"changed": "1", "deleted": "1"}, "member-2")
    await clusters.synced("member-2")


async def test_a_steady_cluster_costs_no_write_to_the_hub(fleet, clusters):
    await clusters.apply()
    before = await clusters.synced()

    async def probes():
        return await fleet.metric("cluster-synchro", "sandfleet_reconciles_total", result="passed")

    so_far = await probes()
    await clusters.put("a")

    async def many_more():
        return await probes() >= so_far + 12

    await eventually(many_more)
    assert (await clusters.get())["metadata"]["resourceVersion"] == before["metadata"]["resourceVersion"]
    assert resource_states(before)["configmaps", "v1"]["status"] == "Syncing"


async def test_g7_messages_that_are_purged_from_a_busy_stream_are_published_again(fleet, clusters):
    await clusters.apply(syncResources=[{"group": "", "resources": ["configmaps", "services"]}])
    await clusters.synced()
    stream, services = (
        f"SANDFLEET_OBJECTS_{clusters.name}",
        f"sandfleet.objects.{clusters.name}.core.v1.services.>",
    )

    await purge(fleet.bus, stream, services, (await stream_info(fleet.bus, stream)).last_sequence)

    await eventually(lambda: fleet.stored(stream, services))

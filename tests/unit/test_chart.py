import ipaddress

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from sandfleet.pod_keeper.network import policy_spec
from sandfleet.pod_keeper.settings import NetworkSettings
from sandfleet.runtime.service import load_services
from tests.support.chart import DEPLOY, FLEET, environment, render

pytestmark = pytest.mark.system

PRODUCTION = yaml.safe_load((DEPLOY / "examples" / "production-values.yaml").read_text())
WORKLOADS = ("Deployment", "StatefulSet")


def secret(name, key):
    return f"k1:{'x' * 32}" if key == "keys" else f"{name}-{key}"


def settings_of(objects, name, monkeypatch):
    [workload] = [
        objects[kind, f"sandfleet-{name}"] for kind in WORKLOADS if (kind, f"sandfleet-{name}") in objects
    ]
    with monkeypatch.context() as patch:
        for variable, value in environment(workload, secret).items():
            patch.setenv(variable, value)
        return load_services()[name].settings()


@pytest.mark.parametrize("values", [{"services": FLEET}, PRODUCTION], ids=["trial", "production"])
def test_every_service_accepts_the_settings_that_the_chart_gives_it(values, monkeypatch):
    objects = render(values)
    for name, service in load_services().items():
        assert (
            f"{name}:sandfleet-nats-users-{name}@"
            in settings_of(objects, name, monkeypatch).nats_url.get_secret_value()
        )
        kind = "StatefulSet" if service.sharded_by and service.elected else "Deployment"
        assert (kind, f"sandfleet-{name}") in objects
    assert (("StatefulSet", "sandfleet-nats") in objects) == (values is not PRODUCTION)
    assert (("StatefulSet", "sandfleet-postgresql") in objects) == (values is not PRODUCTION)


def test_values_reach_the_settings(monkeypatch):
    own = {"settings": {"max-waiting": 2_000_000, "default-namespaces": ["a", "b-*"]}}
    values = PRODUCTION | {
        "services": PRODUCTION["services"] | {"claimer": own, "route-keeper": {"replicas": 0}}
    }
    objects = render(values | {"watchedNamespaces": ["agents"]})
    claimer, scaler = (settings_of(objects, name, monkeypatch) for name in ("claimer", "pool-scaler"))
    assert (claimer.max_waiting, claimer.default_namespaces, claimer.stream_replicas) == (
        2_000_000,
        "a,b-*",
        3,
    )
    assert claimer.gateway_url == "https://sandboxes.example.com"
    assert claimer.hub_namespaces == ["agents", "sandfleet-system"]
    assert (scaler.sharding_config, scaler.shard_ordinal) == ("sandfleet", 0)
    assert (
        environment(objects["StatefulSet", "sandfleet-watcher-east"], secret)["SANDFLEET_SHARDING_NAME"]
        == "east"
    )
    assert objects["StatefulSet", "sandfleet-route-keeper"]["spec"]["replicas"] == 0
    [rules] = objects["PrometheusRule", "sandfleet"]["spec"].values()
    assert rules and objects["ConfigMap", "sandfleet-dashboard"]["data"]["sandfleet.json"]


def test_a_sharded_claimer_gets_its_ordinal_from_a_stateful_set(monkeypatch):
    objects = render({"services": {"claimer": {"shardingConfig": "sandfleet", "replicas": 3}}})
    assert objects["StatefulSet", "sandfleet-claimer"]["spec"]["replicas"] == 3
    assert ("Deployment", "sandfleet-claimer") not in objects
    claimer = settings_of(objects, "claimer", monkeypatch)
    assert (claimer.sharding_config, claimer.shard_ordinal) == ("sandfleet", 0)


def test_only_the_connectors_port_is_exposed_and_the_callers_know_the_other(monkeypatch):
    own = {"enabled": True, "serviceType": "NodePort", "nodePort": 30132, "serviceAnnotations": {"a": "b"}}
    objects = render({"services": FLEET | {"connector-server": own}, "defaults": {"serviceType": "NodePort"}})
    exposed, inner = (objects["Service", f"sandfleet-{name}"] for name in ("connectors", "connector-server"))
    assert (exposed["spec"]["type"], exposed["metadata"]["annotations"]) == ("NodePort", {"a": "b"})
    assert [(port["port"], port["nodePort"]) for port in exposed["spec"]["ports"]] == [(8132, 30132)]
    assert (inner["spec"]["type"], [port["port"] for port in inner["spec"]["ports"]]) == ("ClusterIP", [8133])
    server = settings_of(objects, "connector-server", monkeypatch)
    assert (server.listen, server.proxy_listen) == (":8132", ":8133")
    for caller in ("gateway", "claimer", "snapshot-keeper"):
        address = settings_of(objects, caller, monkeypatch).connector_server
        assert address == "sandfleet-connector-server.sandfleet-system.svc:8133"
    pod = objects["Deployment", "sandfleet-connector-server"]["spec"]["template"]["spec"]
    assert 15 < pod["terminationGracePeriodSeconds"] - server.drain_seconds < 60


@pytest.mark.parametrize("settings", [{}, {"drain-seconds": 0}, {"drain-seconds": 7200.5}])
def test_the_gateways_grace_period_outlasts_its_drain(settings, monkeypatch):
    objects = render({"services": {"gateway": {"settings": settings}}})
    grace = objects["Deployment", "sandfleet-gateway"]["spec"]["template"]["spec"][
        "terminationGracePeriodSeconds"
    ]
    assert 15 < grace - settings_of(objects, "gateway", monkeypatch).drain_seconds < 60


def test_a_service_is_changed_or_left_out_by_itself():
    before = render({})
    after = render({"services": {"gateway": {"imageTag": "next"}, "e2b-api": {"enabled": False}}})
    assert {key for key in after if after[key] != before[key]} == {("Deployment", "sandfleet-gateway")}
    assert {name for _, name in before.keys() - after.keys()} == {"sandfleet-e2b-api"}


def test_no_service_is_bound_to_a_role_that_reads_secrets_without_naming_them():
    objects = render({"services": FLEET})
    bound = [obj["roleRef"] for (kind, _), obj in objects.items() if kind.endswith("RoleBinding")]
    rules = [rule for ref in bound for rule in objects.get((ref["kind"], ref["name"]), {}).get("rules", ())]
    unnamed = [rule for rule in rules if "secrets" in rule["resources"] and "resourceNames" not in rule]
    assert {verb for rule in unnamed for verb in rule["verbs"]} == {"create"}


def test_the_secrets_that_the_values_name_are_kept_from_the_services_too():
    policy = str(render(PRODUCTION)["ValidatingAdmissionPolicy", "sandfleet-secrets"])
    assert all(f"'{name}'" in policy for name in ("inventory", "sandboxes-tls", "sandfleet-signing-keys"))
    assert "system:serviceaccount:sandfleet-system:sandfleet-claimer" in policy


@pytest.mark.parametrize(
    ("values", "options"),
    [({}, ["--api-versions=security.openshift.io/v1"]), ({"assignedUserIds": True}, [])],
)
def test_where_user_ids_are_assigned_no_pod_asks_for_one(values, options):
    objects = render({"services": FLEET} | values, *options)
    pods = [
        obj["spec"]["template"]["spec"] for (kind, _), obj in objects.items() if kind in (*WORKLOADS, "Job")
    ]
    assert len(pods) == len(load_services()) + 4
    for pod in pods:
        assert pod["securityContext"]["runAsNonRoot"]
        assert not pod["securityContext"].keys() & {"runAsUser", "runAsGroup", "fsGroup"}


def test_the_services_insist_on_tls_with_the_bundled_nats():
    objects = render({})
    settings = environment(objects["Deployment", "sandfleet-claimer"], secret)
    assert settings["SANDFLEET_NATS_URL"].startswith("tls://") and settings["SANDFLEET_NATS_CA_FILE"]
    assert "allow_non_tls" not in objects["ConfigMap", "sandfleet-nats"]["data"]["nats.conf"]


def test_kubelet_api_comes_with_the_reflector_and_advertises_its_pod(monkeypatch):
    workload = ("Deployment", "sandfleet-kubelet-api")
    assert workload not in render({})
    values = {"services": FLEET, "kubeletClientCaSecret": "ca", "watchedNamespaces": ["agents"]}
    objects = render(values)
    settings = settings_of(objects, "kubelet-api", monkeypatch)
    assert (settings.listen, settings.advertise_ip) == (":10250", "192.0.2.7")
    pod = objects[workload]["spec"]["template"]["spec"]
    [folder] = [each["name"] for each in pod["volumes"] if each.get("secret", {}).get("secretName") == "ca"]
    assert settings.client_ca_file == f"/etc/sandfleet/{folder}/ca.crt"
    assert "extension-apiserver-authentication" in str(objects["ClusterRole", "sandfleet-kubelet-api"])


def test_the_reflector_hears_that_kubelet_api_is_off_and_the_webhook_hears_its_storage_class(monkeypatch):
    assert settings_of(render({"services": FLEET}), "reflector", monkeypatch).has_kubelet_api
    reflector = {"enabled": True, "settings": {"virtual-storage-class": "far"}}
    objects = render({"services": FLEET | {"reflector": reflector, "kubelet-api": {"enabled": False}}})
    assert not settings_of(objects, "reflector", monkeypatch).has_kubelet_api
    assert settings_of(objects, "webhook", monkeypatch).virtual_storage_class == "far"


def test_only_a_deployed_reflector_lets_the_watcher_read_secrets():
    role = ("ClusterRole", "sandfleet-watcher-secrets")
    assert role in render({"services": FLEET}) and role not in render({})
    assert (
        render({})["Deployment", "sandfleet-gateway"]["spec"]["template"]["spec"][
            "automountServiceAccountToken"
        ]
        is False
    )


@pytest.mark.parametrize(
    ("values", "said"),
    [
        ({"services": {"claimers": {}}}, "services.claimers is not a value"),
        ({"services": {"claimer": {"replica": 2}}}, "services.claimer.replica is not a value"),
        ({"services": {"gateway": {"settings": {"workers": 2}}}}, "settings.workers is not a value"),
        ({"services": {"gateway": {"shardingConfig": "a"}}}, "cannot be sharded"),
        ({"services": {"connector-server": {"enabled": True}}}, "needs services.cluster-synchro"),
        ({"services": {"gateway": {"nodePort": 30080}}}, "nodePort needs the serviceType"),
        ({"nats": {"streamReplicas": 3}}, "need nats.urls"),
        ({"nats": {"urls": ["nats://me:secret@host"]}}, "without a user"),
        ({"nats": {"urls": ["nats://host"], "auth": "credentials"}}, "needs nats.credentialsSecret"),
        ({"ingress": {"enabled": True}}, "needs ingress.domain"),
        ({"ingress": {"domain": "https://example.com"}}, "ingress.domain"),
        ({"image": {"tag": 1.1}}, "image.tag"),
        ({"image": {"registry": "example.com/team/"}}, "image.registry"),
        ({"watchedNamespaces": "team"}, "watchedNamespaces"),
        ({"services": {"search": {"enabled": "false"}}}, "search.enabled"),
    ],
)
def test_a_mistake_in_the_values_is_named(values, said):
    with pytest.raises(RuntimeError, match=said):
        render(values)


def reaches(spec, address):
    address = ipaddress.ip_address(address)
    blocks = [peer["ipBlock"] for rule in spec["egress"] if "ports" not in rule for peer in rule["to"]]
    return any(
        address in ipaddress.ip_network(block["cidr"])
        and not any(address in ipaddress.ip_network(each) for each in block.get("except", ()))
        for block in blocks
    )


def test_sandboxes_reach_the_internet_and_what_was_allowed_and_nothing_else():
    settings = NetworkSettings(blocked_ranges="203.0.113.0/24", allowed_ranges="10.9.0.0/16, 2000::/3")
    spec = policy_spec(settings, "hub", ["198.51.100.7", "10.9.0.1", "2001:db8::1"])
    assert all(reaches(spec, each) for each in ("198.51.100.8", "10.9.0.2", "2001:db8::2"))
    closed = (
        "198.51.100.7",
        "10.9.0.1",
        "2001:db8::1",
        "203.0.113.9",
        "169.254.0.1",
        "100.64.0.1",
        "fe80::1",
    )
    assert not any(reaches(spec, each) for each in closed)
    assert not reaches(policy_spec(NetworkSettings(), "hub", []), "2001:db8::2")


@given(
    st.one_of(
        *(
            st.ip_addresses(network=each)
            for each in ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")
        )
    )
)
def test_no_private_address_is_reachable_by_default(address):
    assert not reaches(policy_spec(NetworkSettings(), "hub", []), address)


def test_the_retention_of_events_and_of_audit_events_can_be_set(monkeypatch):
    services = {"watcher": {"settings": {"event-hours": 168}}, "claimer": {"settings": {"audit-hours": 8760}}}
    objects = render({"services": services})
    assert settings_of(objects, "watcher", monkeypatch).event_hours == 168
    assert settings_of(objects, "claimer", monkeypatch).audit_hours == 8760


def test_the_console_is_exposed_to_nothing_and_never_shares_a_host_with_sandboxes():
    ingress = {"enabled": True, "domain": "sandboxes.example.com"}

    def at(url):
        return render(
            {"ingress": ingress, "services": FLEET | {"console": {"settings": {"console-url": url}}}}
        )

    objects = at("https://console.example.com")
    assert objects["Service", "sandfleet-console"]["spec"]["type"] == "ClusterIP"
    assert "console" not in str(objects["Ingress", "sandfleet"])
    volumes = objects["Deployment", "sandfleet-console"]["spec"]["template"]["spec"]["volumes"]
    assert [each["secret"]["items"] for each in volumes if each["name"] == "search"] == [
        [{"key": "tls.crt", "path": "tls.crt"}]
    ]
    for url in ("https://Sandboxes.example.com:8443", "https://console.sandboxes.example.com"):
        with pytest.raises(RuntimeError, match="must lie outside"):
            at(url)

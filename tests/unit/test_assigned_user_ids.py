"""OpenShift runs each container as a user of its own choosing, and refuses one that asks for another."""

import os

import pytest

from sandfleet.agent.system import users
from sandfleet.pod_keeper.injection import with_injected_agent
from sandfleet.resources.sharding.sidecar import Injection, inject_into


def copier_in(spec):
    return with_injected_agent(spec, {}, "agent")["initContainers"][0]


def proxy_in(spec):
    meta = {"name": "operator"}
    workload = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": meta}
    workload["spec"] = {"template": {"metadata": {}, "spec": spec}}
    inject_into([workload], Injection(image="a", nats_secret="b", nats_secret_key="c", port=1, health_port=2))
    return spec["initContainers"][0]


@pytest.mark.parametrize("added_to", [copier_in, proxy_in])
@pytest.mark.parametrize(
    ("pod", "user"), [({}, None), ({"runAsUser": 4321}, None), ({"runAsUser": 0}, 65532)]
)
def test_a_container_that_we_add_names_a_user_only_in_place_of_root(added_to, pod, user):
    security = added_to({"containers": [{"name": "main"}], "securityContext": pod})["securityContext"]
    assert (security.get("runAsUser"), security["runAsNonRoot"]) == (user, True)


def test_an_agent_with_an_unknown_user_id_has_a_home_where_it_can_write(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "geteuid", lambda: 1_000_680_000)
    monkeypatch.setattr(users, "SDK_HOME", str(tmp_path), raising=False)
    monkeypatch.setenv("HOME", "/")
    assert users.Users(None).named("user").home == tmp_path

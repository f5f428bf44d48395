"""Standing in line in several clusters, pools' sizes and needs, and the rights in a member."""

import time

import pytest

from sandfleet.claimer.scheduling.multi_cluster import MultiClusterTicket
from sandfleet.claimer.scheduling.stock import Stock, Ticket
from sandfleet.reflector.kinds import KINDS
from sandfleet.reflector.model.references import references_in
from sandfleet.resources.fleet.member_sizes import parse_sizes
from sandfleet.resources.names import SANDBOX_CLAIMS, SANDBOX_OWNERS
from sandfleet.resources.registration.account import offloading_rules, sandbox_rules
from sandfleet.resources.sandboxes.sandbox import Sandbox, controlled_by
from sandfleet.runtime.service import load_services


def warm(cluster, name):
    metadata = {"namespace": "ns", "name": name, "uid": name, "resourceVersion": 1}
    metadata |= {
        "creationTimestamp": "2026-01-01T00:00:00Z",
        "ownerReferences": controlled_by("SandboxSet", "p", "id"),
    }
    ready = [{"type": "Ready", "status": "True"}]
    status = {"phase": "Running", "conditions": ready, "podInfo": {"podIP": "192.0.2.1"}}
    return Sandbox.read(cluster, {"metadata": metadata, "status": status})


class Fleet:
    def __init__(self, turns=4):
        self.stocks = {cluster: Stock(turns, lambda _: "", time.time) for cluster in ("hub", "edge")}
        self.woken = []

    def add(self, cluster, name):
        self.stocks[cluster].on_change(None, warm(cluster, name))

    def places(self, name, patient=True):
        ticket = Ticket("owner", "", 0, patient, lambda: self.woken.append(name))
        return MultiClusterTicket(
            [(stock, f"{cluster}/ns/id") for cluster, stock in self.stocks.items()], ticket
        )


def test_a_claim_waits_for_a_turn_in_the_hub_while_that_has_stock_for_it():
    fleet = Fleet(turns=1)
    for cluster, name in (("hub", "a"), ("hub", "b"), ("edge", "c")):
        fleet.add(cluster, name)
    with fleet.places("first") as first, fleet.places("second") as second:
        with fleet.places("third") as third:
            assert [each.candidate and each.candidate.key.cluster for each in (first, second, third)] == [
                "hub",
                None,
                "edge",
            ]
        assert not second.is_in_every_queue


def test_a_claim_in_every_line_takes_one_sandbox_and_leaves_the_other_lines():
    fleet = Fleet()
    with fleet.places("it") as places:
        assert not places.woken
        fleet.add("edge", "a")
        fleet.add("hub", "b")
        assert (places.candidate.key.name, fleet.woken, fleet.stocks["hub"].available("hub/ns/id")) == (
            "a",
            ["it"],
            1,
        )


def test_an_impatient_claim_is_sent_away_only_when_every_cluster_is_empty():
    fleet = Fleet()
    fleet.add("edge", "a")
    with fleet.places("holder"):
        impatient = fleet.places("impatient", patient=False)
        impatient.__enter__()
        assert not impatient.woken
    assert impatient.candidate.key.name == "a"
    fleet.stocks["edge"].on_change(impatient.candidate, None)
    impatient.__exit__(None, None, None)
    with fleet.places("last", patient=False) as last:
        assert (last.woken, last.candidate) == (True, None)


def test_sizes_as_people_type_them():
    assert parse_sizes(" edge-1 = 20,\r\n*=5, ") == {"edge-1": 20, "*": 5}
    for text, message in (("5", "like edge-1=20"), ("edge=-1", "like edge-1=20"), ("hub=1", "spec.replicas")):
        with pytest.raises(ValueError, match=message):
            parse_sizes(text)


def test_what_a_pool_uses_is_found_in_a_template_of_any_shape():
    pod = {
        "imagePullSecrets": [{"name": "pull"}, "junk"],
        "volumes": [
            {"secret": {"secretName": "files"}},
            {"projected": {"sources": [{"configMap": {"name": "a"}}]}},
        ],
        "containers": [
            {"env": [{"valueFrom": {"secretKeyRef": {"name": 5}}}, {"valueFrom": {"configMapKeyRef": None}}]}
        ],
    }
    assert set(references_in({"template": {"spec": pod}, "templateRef": {"name": "t"}})) == {
        ("secret", "pull"),
        ("secret", "files"),
        ("configmap", "a"),
        ("sandboxtemplate", "t"),
    }


def test_a_members_account_has_every_right_that_the_services_use_there():
    def rights(rules):
        return {
            (group, name, verb)
            for r in rules
            for group in r["apiGroups"]
            for name in r["resources"]
            for verb in r["verbs"]
        }

    hosting = [service for service in load_services().values() if service.serves_hosts]
    hub_only = (SANDBOX_CLAIMS.plural, SANDBOX_OWNERS.plural, "checkpoints", "persistentvolumes")
    hub_only += ("poolautoscalers", "announcements", "secretsets", "templates", "templatebuilds")
    hub_only += ("namespaceoffloadings", "trafficpolicies", "globaltrafficpolicies")
    used = rights(
        rule.rbac() for service in hosting for rule in service.rules if rule.resource.plural not in hub_only
    )
    copies = [kind.copies.resource for kind in KINDS if not kind.flows_back]
    used |= {
        (each.group, each.plural, verb) for each in copies for verb in ("watch", "create", "patch", "delete")
    }
    assert len(hosting) == 7
    assert used - rights(offloading_rules() + sandbox_rules()) == set()

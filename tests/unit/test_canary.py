"""The canary's program, on loopback, and what follows from its outcomes."""

import socket
import subprocess
import sys

import pytest
from pydantic import ValidationError

from sandfleet.pod_keeper.canary import manifests, program, verdicts
from sandfleet.pod_keeper.canary.verdicts import Findings, Verdict, flaw_of
from sandfleet.pod_keeper.network import policy_spec
from sandfleet.pod_keeper.settings import PodKeeperSettings
from tests.support.waiting import eventually

HERE = "127.0.0.1"
NOW = 1_000_000


def policy(uid="a", **changes):
    return {
        "metadata": {"uid": uid, "namespace": "ns", "name": "ours"},
        "spec": policy_spec(PodKeeperSettings(), "hub", []) | changes,
    }


async def test_g14_the_probe_passes_only_if_it_reaches_one_port_and_not_the_other():
    with socket.socket() as first, socket.socket() as second, socket.socket() as closed:
        for each in (first, second, closed):
            each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            each.bind((HERE, 0))
        allowed, denied, refused = (each.getsockname()[1] for each in (first, second, closed))
        [container] = manifests.listener_pod(policy(), "image", {}, {})["spec"]["containers"]
        assert "$(" not in container["command"][2], "the kubelet would expand it"
        command = [
            sys.executable,
            "-I",
            *container["command"][1:],
            "listener",
            HERE,
            str(allowed),
            str(denied),
        ]
        with subprocess.Popen(command) as listener:
            try:
                await eventually(lambda: program.is_greeted(HERE, allowed))
                assert program.probe(HERE, allowed, denied, 0.2) == "open"
                assert program.probe(HERE, allowed, refused, 0.2) == "enforced"
                assert program.probe(HERE, refused, refused, 0.2) == "unreachable"
            finally:
                listener.kill()


@pytest.mark.parametrize(
    ("rounds", "outcome"),
    [
        (["both"] * 5 + ["first"] * 3, "enforced"),
        (["neither"] * 5 + ["first"] * 3, "enforced"),
        (["first", "first", "both"] * 30, "open"),
        (["first", "neither"] * 40, "unreachable"),
        (["silent"] * 30, "unreachable"),
    ],
)
def test_g14_the_probe_allows_for_a_late_policy_but_not_for_a_lost_packet(monkeypatch, rounds, outcome):
    answers = {
        "both": [True, True],
        "first": [True, False, True],
        "neither": [False, False],
        "silent": [True, None],
    }
    script, clock = iter(answer for each in rounds for answer in answers[each]), iter(range(100))
    monkeypatch.setattr(program, "is_greeted", lambda *_: next(script))
    monkeypatch.setattr(program, "PAUSE_SECONDS", 0)
    monkeypatch.setattr(program, "time", type("Time", (), {"monotonic": clock.__next__, "sleep": float}))

    assert program.probe(HERE, 1, 2, 20) == outcome


@pytest.mark.parametrize(
    ("enforced", "age", "inconclusive", "reason"),
    [
        (None, 0, 0, "NetworkCheckPending"),
        (None, 0, 2, "NetworkCheckPending"),
        (None, 0, 3, "NetworkUnverified"),
        (True, 0, 0, None),
        (True, 23 * 3600, 500, None),
        (True, 25 * 3600, 500, "NetworkUnverified"),
        (True, 25 * 3600, 0, "NetworkCheckPending"),
        (True, -25 * 3600, 0, "NetworkCheckPending"),
        (False, 60, 5, "NetworkUnconfined"),
        (False, 3600, 0, "NetworkCheckPending"),
    ],
)
def test_g14_only_a_recent_proof_lifts_the_hold(enforced, age, inconclusive, reason):
    verdict = None if enforced is None else Verdict.of(policy(), enforced, NOW - age)
    hold = Findings(None, verdict, "x" * 5000, inconclusive).hold("c" * 63, "n" * 63, NOW)

    assert (hold and hold.reason) == reason
    assert not hold or len(hold.message) < 900, "its advice would be cut off"


def test_g14_a_proof_belongs_to_one_policy_and_is_renewed_when_its_egress_changes():
    proof = Verdict.of(policy(), True, NOW)

    def read(uid, text):
        return Verdict.read({"metadata": {"uid": uid, "annotations": {verdicts.ANNOTATION: text}}})

    assert read("a", proof.model_dump_json()) == proof
    assert read("copy", proof.model_dump_json()) is read("a", "{") is read("a", "true") is None
    assert proof.due_at(policy(ingress=[]), 3600) == NOW + 3600
    assert proof.due_at(policy(egress=[{}]), 3600) < NOW


def test_g14_a_policy_that_would_leave_the_probe_to_the_canarys_own_is_refused():
    assert flaw_of(policy()) is flaw_of(policy(podSelector={})) is None
    assert "no NetworkPolicy" in flaw_of(None)
    assert "limits no egress" in flaw_of(policy(policyTypes=["Ingress"]))
    for labels in ({"app": "x"}, manifests.PROBE_LABELS):
        assert "every sandbox" in flaw_of(policy(podSelector={"matchLabels": labels}))


def test_clusters_are_accepted_by_name_alone():
    assert PodKeeperSettings(open_clusters=" Hub, edge-1,").accepted_clusters == ["edge-1", "hub"]
    with pytest.raises(ValidationError, match="no cluster's name"):
        PodKeeperSettings(open_clusters="*")

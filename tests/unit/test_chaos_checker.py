"""Each of the checker's verdicts can go either way."""

import ast
from dataclasses import replace
from pathlib import Path

import pytest

from sandfleet.runtime.discovery import service_names
from tests.chaos import checker, evidence, schedule
from tests.chaos.evidence import (
    Answer,
    CommandRun,
    Dial,
    Evidence,
    Fault,
    Handed,
    LimitedClaim,
    Pair,
    PoolChange,
    Probe,
    RulesUpdate,
    SandboxChange,
    Submission,
)

HANDED = Handed("id", "hub", "one", "token", "127.1.0.1")


def sandbox(at, name, claim=None, is_gone=False):
    return SandboxChange(at, "hub", name, "pool", claim, is_gone)


def ending(*hours):
    return {
        "sandboxes": [
            replace(sandbox(5, "one", "job"), shutdown_at=f"2030-01-01T{hour}:00:00Z") for hour in hours
        ]
    }


def fault(kind, target="all", **more):
    return Fault(kind, target, 100, 130, 135, **more)


def dialled(reached, *later, error=""):
    """`a` is allowed and then `b`, and both are dialled at 105."""
    updates = [RulesUpdate({"a"}, 1, 2), RulesUpdate({"b"}, 3, 4, error), *later]
    return {"updates": updates, "dials": [Dial(105, 106, frozenset("ab"), frozenset(reached))]}


def evidence_with(**additions):
    """A pool of one, whose first member is claimed, probed and kept."""
    found = Evidence(
        answers=[Answer("job", 2, 3, HANDED)],
        sandboxes=[sandbox(1, "one"), sandbox(2, "one", "job"), sandbox(3, "two")],
        pools=[PoolChange(0, "hub", "pool", 1, "")],
        probes=[Probe(4, 5, "gateway", "one", "")],
        sightings={"Secret": set(), "credential": set(), **checker.CONTROL_PLACES},
    )
    for name, more in additions.items():
        present = getattr(found, name)
        setattr(found, name, present | more if isinstance(more, dict) else present + more)
    return found


STRAY = {"sandboxes": [sandbox(111, "two", "lost")], "answers": [Answer("lost", 110, 112, error="timeout")]}
LATER_WIPE = Fault("wipe-nats", "all", 140, 145, 150)
OVERSHOOT = {"sandboxes": [sandbox(140, "three")]}
REFUSED = {"probes": [Probe(110, 111, "gateway", "one", "502")]}
SHOWN = {
    "faults": [fault("freeze-watchers", stale_in_metrics=True)],
    "pools": [PoolChange(116, "hub", "pool", 1, "CacheStale")],
}


@pytest.mark.parametrize(
    ("additions", "broken"),
    [
        ({}, ""),
        ({"sandboxes": [sandbox(5, "one", "other"), sandbox(6, "one", "job")]}, "G1"),
        ({"answers": [Answer("other", 2, 3, HANDED)]}, "G1 G4"),
        (
            {
                "answers": [Answer("job", 4, 5, replace(HANDED, name="two"))],
                "sandboxes": [sandbox(4, "two", "job")],
            },
            "G2",
        ),
        ({"released_at": {"job": 9}}, "G2"),
        (STRAY, "G2"),
        (STRAY | {"faults": [fault("wipe-nats")]}, ""),
        (STRAY | {"faults": [LATER_WIPE]}, "G2"),
        (STRAY | {"faults": [LATER_WIPE, fault("freeze", "claimer-2")]}, ""),
        ({"answers": [Answer("silent", 2, 200, error="unavailable")]}, "G3"),
        ({"answers": [Answer("refused", 2, 3, error="unknown_pool: no such pool")]}, "G3"),
        ({"answers": [Answer("unlucky", 2, 3, error="unavailable: no answer")]}, ""),
        ({"submissions": [Submission("bare", 2)], "faults": [fault("wipe-nats")]}, ""),
        ({"submissions": [Submission("bare", 140)], "faults": [fault("wipe-nats")]}, "G3"),
        ({"sandboxes": [sandbox(8, "one", "job", True)], "released_at": {"job": 9}}, "G4"),
        ({"sandboxes": [sandbox(10, "one", "job", True)], "released_at": {"job": 9}}, ""),
        (ending(10, 10, 11), ""),
        (ending(11, 10), "G15"),
        ({"commands": [CommandRun("a", "in", "in", 3)] * 2, "commands_started": ["a"]}, ""),
        ({"commands_started": ["a", "b", "a"]}, "G13"),
        ({"commands": [CommandRun("a", "in", "inin", 3)]}, "G13"),
        ({"commands": [CommandRun("a", "in", error="unavailable")]}, "G13"),
        (dialled("b"), ""),
        (dialled("ab"), "G14"),
        (dialled(""), "G14"),
        (dialled("") | {"faults": [fault("kill-firewall")]}, ""),
        (dialled("a") | {"faults": [fault("kill-firewall")]}, "G14"),
        (dialled("a", error="timeout"), ""),
        (dialled("b", RulesUpdate({"a"}, 10, 11), error="timeout"), ""),
        (dialled("ab", RulesUpdate({"a"}, 100, 101), error="timeout"), "G14"),
        (dialled("ab", RulesUpdate({"a"}, 107, 108)), "G14"),
        (OVERSHOOT, "G5"),
        (OVERSHOOT | {"faults": [fault("freeze", "pool-scaler-2")]}, ""),
        (
            OVERSHOOT
            | {"pools": [PoolChange(50, "hub", "pool", 2, ""), PoolChange(60, "hub", "pool", 1, "")]},
            "G5",
        ),
        (
            OVERSHOOT
            | {"pools": [PoolChange(50, "hub", "pool", 2, ""), PoolChange(139, "hub", "pool", 1, "")]},
            "",
        ),
        ({"sizes": [Pair("members", 1, 0)]}, "G5"),
        (SHOWN, ""),
        (SHOWN | {"sandboxes": [sandbox(125, "two", is_gone=True)]}, "G6"),
        ({"faults": [fault("freeze-watchers")]}, "G6 G6"),
        ({"answers": [Answer("job", 4, 5, replace(HANDED, token="new"))]}, "G7"),
        ({"answers": [Answer("job", 4, 5, error="unavailable", is_of_held=True)]}, "G7"),
        ({"faults": [fault("kill", "watcher", takeover_seconds=60.2)]}, "G7"),
        ({"probes": [Probe(at, at + 1, "gateway-2", "one", "404") for at in (4, 30, 70)]}, "G7"),
        (REFUSED, "G7"),
        (REFUSED | {"faults": [fault("kill", "gateway")]}, ""),
        (REFUSED | {"faults": [fault("kill", "gateway-2")]}, "G7"),
        ({"convergence": [Pair("copies", {"a": 2}, {"a": 1})]}, "G7"),
        ({"sightings": {"Secret": {"logs"}}}, "G8"),
        ({"sightings": {"token": checker.TOKEN_PLACES | {"stream SANDFLEET_ROUTES"}}}, "G8"),
        ({"sightings": {"ConfigMap": {"inventory"}}}, "G8"),
        ({"sightings": {"log line": set()}}, "G8"),
        ({"bystanders": [Pair("version", 1, 2)]}, "G9"),
        (REFUSED | {"faults": [fault("restart-api", "hub")]}, "G10"),
        ({"faults": [fault("freeze-member")]}, "G10"),
        ({"faults": [fault("freeze-member")], "answers": [Answer("job", 120, 121, HANDED)]}, ""),
        (
            {
                "faults": [fault("freeze-member")],
                "answers": [Answer("job", at, at + 1, HANDED) for at in (*range(5, 100), 120)],
            },
            "G10",
        ),
    ],
)
def test_the_checker_names_what_is_broken_and_nothing_else(additions, broken):
    found = checker.violations(evidence_with(**additions))
    assert [text.partition(":")[0] for text in found] == broken.split(), found


def limited(*held):
    claims = [LimitedClaim(claim, since, until, f"{claim}-{since}") for claim, since, until in held]
    return [*claims, LimitedClaim("refused", 110, error="quota_exceeded: holds 1")]


@pytest.mark.parametrize(
    ("claims", "faults", "broken"),
    [
        (limited(("a", 110, 111), ("b", 111, 112)), [], ""),
        (limited(("a", 110, 112), ("b", 111, 112)), [], "QUOTA"),
        (limited(("a", 141, 152), ("b", 151, 152)), [LATER_WIPE], ""),
        (limited(("a", 141, 152), ("b", 150, 152), ("c", 151, 152)), [LATER_WIPE], "QUOTA"),
        (limited(("a", 110, 111), ("a", 111, 112)), [], "G2"),
        (limited(("a", 110, 111))[:1], [], "QUOTA"),
    ],
)
def test_the_checker_holds_an_owner_to_its_quota_and_to_one_sandbox_for_each_id(claims, faults, broken):
    found = checker.violations(replace(evidence_with(faults=faults, limited_claims=claims), quota=1))
    assert [text.partition(":")[0] for text in found] == broken.split(), found


@pytest.mark.parametrize("module", [checker, evidence])
def test_the_checker_shares_no_code_with_the_services(module):
    nodes = list(ast.walk(ast.parse(Path(module.__file__).read_text())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {name.name for node in nodes if isinstance(node, ast.Import) for name in node.names}
    assert imported <= {"collections", "dataclasses", "math", evidence.__name__}


def test_a_seed_fixes_its_faults_and_a_few_seeds_bring_every_kind():
    def planned(seed):
        return [each for faults in schedule.rounds(seed, 4, service_names()) for each in faults]

    assert planned(1) == planned(1) != planned(2)
    assert len(planned(1)) == 10
    kinds = {each.kind for seed in range(3) for each in planned(seed)}
    assert kinds == {"kill", "freeze", *schedule.INFRASTRUCTURE, *schedule.ALONE}


def test_twenty_seeds_kill_and_freeze_every_service():
    services = service_names()
    rounds = [faults for seed in range(1, 21) for faults in schedule.rounds(seed, 4, services)]
    done = {(each.kind, each.target) for faults in rounds for each in faults}
    assert done >= {(kind, service) for kind in ("kill", "freeze") for service in services}

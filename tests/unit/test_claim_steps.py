"""Every branch of `next_step`, the rule about locks, and the formats that claimers share."""

import json
from dataclasses import replace
from types import SimpleNamespace

import pytest

from sandfleet.claimer.model import steps
from sandfleet.claimer.model.agent_plan import AgentPlan
from sandfleet.claimer.model.claim_patches import lock_patch
from sandfleet.claimer.model.claim_state import AgentFailure, Candidate, ClaimState, EmptyPool, Observations
from sandfleet.claimer.model.locks import LockHistory
from sandfleet.claimer.model.policy import OwnerPolicy
from sandfleet.claimer.model.record import CANCELLED, NO_RECORD, Entry, Record
from sandfleet.claimer.model.request import SubmittedClaim, resolve_options
from sandfleet.claimer.model.sandbox import intent_for, read_sandbox
from sandfleet.claimer.model.state_machine import next_step
from sandfleet.claimer.state import peers
from sandfleet.kube import HUB, Key
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.replies import ClaimMetrics, Step
from sandfleet.messages.requests import ClaimRequest
from tests.support.claimers import KEYS, POOL, merged
from tests.support.objects import NOW, sandbox_object

DEADLINE = NOW + 60


def submitted(**fields):
    return SubmittedClaim("alice", ClaimRequest.check({"id": "job", "pool": "pool", **fields}), "d", 0, NOW)


def locked_with(intent, **fields):
    patch = lock_patch(submitted(), resolve_options(submitted(), {}, OwnerPolicy()), intent, DEADLINE, NOW)
    return read_sandbox(KEYS, HUB, merged(sandbox_object("box", **fields), patch))


WARM = read_sandbox(KEYS, HUB, sandbox_object("box"))
COLD, WITH_AGENT = replace(WARM, ready=False), replace(WARM, features=("agent",))
INTENT = intent_for(WARM, KEYS.lock(WARM.id, "alice", "job", "d"), "update", None)
SLOW = INTENT.model_copy(update={"ready_by": NOW + 30})
OWN = INTENT.model_copy(update={"ready_by": DEADLINE, "lock_type": "create"})
HELD, READY, STARTING = locked_with(INTENT), locked_with(SLOW), locked_with(SLOW, ready=False)
BROKEN = replace(STARTING, reason="StartContainerFailed")
BEGUN = NO_RECORD.begun("d", "default", "pool", DEADLINE)
LOCKING, IN_SETUP = BEGUN.locking(INTENT), BEGUN.locking(SLOW).setting_up()
SERVED, SPENT = LOCKING.served(HELD.summary(NOW)), BEGUN.abandoning("bad")
NO_STOCK, FULL = SandfleetError("no_stock", ""), SandfleetError("overloaded", "")
FAILED, EMPTY, LATE = BEGUN.failed(NO_STOCK.info), EmptyPool(False, True), EmptyPool(True, True)


def decide(
    record,
    *,
    at=NOW,
    stored_at=NOW,
    ask=None,
    locked=(),
    silent=None,
    tried=None,
    lost=None,
    own=None,
    digest="d",
    queued=False,
    **seen,
):
    claim = replace(submitted(**ask or {}), digest=digest)
    facts = {"is_checked": "pool" in seen} | seen
    observed = Observations(options=resolve_options(claim, {}, OwnerPolicy()), **facts)
    state = ClaimState(
        claim, Entry("s", 1, record, 1, stored_at), not seen, seen=observed, is_queued_to_create=queued
    )
    state.own_lock = own and own.lock
    if tried:
        state.locks.note_tried(tried)
    if lost:
        state.locks.note_lost(lost)
    return next_step(state, locked, at, silent_member=silent)


def in_words(step):
    match step:
        case steps.IfUnchanged():
            return f"IfUnchanged {in_words(step.then)}"
        case steps.Answer() | steps.Fail() | steps.Repair():
            detail = (
                step.record.error.code
                if step.record.error
                else "pending"
                if step.record.pending
                else "served"
            )
        case steps.Acquire():
            detail = step.source
        case steps.Lock():
            detail = "write" if step.may_write else "look"
        case steps.StoreIntent():
            detail = (f"{step.ready_by - NOW:g}" if step.ready_by else "") + " probing" * step.probes_agent
        case steps.AwaitReady() | steps.AwaitFreshCache():
            detail = f"{step.until - NOW:g}"
        case _:
            detail = ""
    return f"{type(step).__name__} {detail}".strip()


def offered(sandbox, **facts):
    return {"pool": POOL, "candidate": Candidate(sandbox, "update"), **facts}


def empty(answer, **facts):
    return {"pool": POOL, "empty_pool": answer, **facts}


def init(failure, **facts):
    return {"sandbox": BY_LOCK, "agent_failure": failure, **facts}


BY_LOCK, RECOVERED = replace(HELD, agent_plan=AgentPlan()), SERVED.recovered()
REFUSED, SILENT = AgentFailure("", None), AgentFailure("", NOW + 1)
MOUNT = {"dynamicVolumesMount": [{"pvName": "data", "mountPath": "/data"}]}
RESERVE, CREATE = {"reserveFailedSandbox": True}, {"createOnNoStock": True}
TABLE = {
    "a new claim": (None, {}, "Begin"),
    "NATS lost a lock that was handed out": (None, {"locked": [HELD]}, "Repair served"),
    "NATS lost a lock in setup": (None, {"locked": [STARTING]}, "Repair pending"),
    "a new record lacks a tried lock": (BEGUN, {"tried": INTENT}, "Repair pending"),
    "a tried lock that is lost needs no record": (BEGUN, {"tried": INTENT, "lost": INTENT}, "FindPool"),
    "cancelled, whatever the body": (BEGUN.failed(CANCELLED), {"digest": "x"}, "Answer cancelled"),
    "its release overtook it": (NO_RECORD.released_early(), {}, "Fail cancelled"),
    "sent well after a release": (NO_RECORD.released_early(), {"stored_at": NOW - 1}, "Begin"),
    "served": (SERVED, {}, "Answer served"),
    "served for another body": (SERVED, {"digest": "x"}, "Answer conflict"),
    "pending for another body": (BEGUN, {"digest": "x"}, "Answer conflict"),
    "redelivered after a failure": (FAILED, {}, "Answer no_stock"),
    "sent again after a failure": (FAILED, {"stored_at": NOW - 1}, "Begin"),
    "another body after a failure": (FAILED, {"digest": "x"}, "Begin"),
    "sent again after spending": (SPENT.failed(NO_STOCK.info), {"stored_at": NOW - 1}, "Answer no_stock"),
    "refused": (BEGUN, {"refusal": NO_STOCK}, "Fail no_stock"),
    "refused after spending": (SPENT, {"refusal": NO_STOCK}, "Fail setup_failed"),
    "no room to wait": (BEGUN, {"refusal": FULL}, "Fail overloaded"),
    "no room, but admitted elsewhere": (IN_SETUP, {"refusal": FULL}, "HandBack"),
    "its member is silent": (LOCKING, {"silent": "edge"}, "LeaveMember"),
    "silent after the lock": (LOCKING, {"silent": "edge", "sandbox": HELD}, "HandOut"),
    "its agent is behind a lost link": (
        IN_SETUP,
        {"silent": "edge", "sandbox": READY, "agent_failure": AgentFailure("no link", NOW + 1)},
        "LeaveMember",
    ),
    "silent in setup": (
        IN_SETUP,
        {"silent": "edge", "sandbox": READY, "kubernetes_failed": True},
        "LeaveMember",
    ),
    "Kubernetes failed": (LOCKING, {"kubernetes_failed": True}, "Retry"),
    "Kubernetes failed to the end": (LOCKING, {"kubernetes_failed": True, "at": DEADLINE}, "Fail timeout"),
    "its claimer died between intent and lock": (LOCKING, {}, "Lock write"),
    "its claimer died after the lock": (LOCKING, {"locked": [HELD]}, "Lock write"),
    "the last chance to lock": (LOCKING, {"at": DEADLINE + 5}, "Lock write"),
    "too late to lock": (LOCKING, {"at": DEADLINE + 6}, "Lock look"),
    "too late to lock for setup": (IN_SETUP, {"at": DEADLINE + 1}, "Lock look"),
    "locked": (LOCKING, {"sandbox": HELD}, "HandOut"),
    "lost the lock": (LOCKING, {"lost": INTENT}, "FindPool"),
    "deleted in setup": (IN_SETUP, {"lost": SLOW}, "Abandon"),
    "begun": (BEGUN, {"at": DEADLINE + 5}, "FindPool"),
    "begun too late": (BEGUN, {"at": DEADLINE + 6}, "Fail timeout"),
    "has its pool": (SPENT, {"pool": POOL, "is_checked": False}, "Check"),
    "has spent two, so no check can give another error": (
        SPENT.abandoning("bad"),
        {"pool": POOL, "is_checked": False},
        "Fail setup_failed",
    ),
    "checked": (SPENT, {"pool": POOL}, "Acquire warm"),
    "has named a new sandbox": (BEGUN.creating(Key(HUB, "default", "x")), {"pool": POOL}, "Acquire new"),
    "has spent two": (SPENT.abandoning("bad"), {"pool": POOL}, "Fail setup_failed"),
    "has spent the one to reserve": (SPENT, {"pool": POOL, "ask": RESERVE}, "Fail setup_failed"),
    "empty, and may create": (BEGUN, empty(EMPTY, ask=CREATE), "Acquire new"),
    "empty by a stale cache": (BEGUN, empty(EmptyPool(False, False), ask=CREATE), "AwaitFreshCache 1"),
    "no turn to create came": (BEGUN, empty(LATE, ask=CREATE, queued=True), "Fail timeout"),
    "empty to the end": (BEGUN, empty(LATE, ask=CREATE), "Fail no_stock"),
    "empty, and does not wait": (BEGUN, empty(EMPTY, ask={"wait": False}), "Fail no_stock"),
    "a warm candidate": (BEGUN, offered(WARM), "StoreIntent"),
    "it lacks the agent": (BEGUN, offered(WARM, ask={"envVars": {"A": "b"}}), "Fail no_stock"),
    "it lacks volumes": (BEGUN, offered(WARM, ask={"pauseOnExpiry": True}), "Fail data_loss"),
    "it is starting": (BEGUN, offered(COLD, at=NOW + 50), "StoreIntent 60"),
    "it has another image": (
        BEGUN,
        offered(WARM, ask={"image": "a:2", "waitReadyTimeoutSeconds": 9}),
        "StoreIntent 9",
    ),
    "no time for it to start": (BEGUN, offered(COLD, at=DEADLINE), "Fail timeout"),
    "its agent gets a last chance": (BEGUN, offered(WITH_AGENT, at=DEADLINE), "StoreIntent 65 probing"),
    "its agent has yet to start": (BEGUN, offered(replace(WITH_AGENT, ready=False)), "StoreIntent 30"),
    "its agent has a mount to make": (BEGUN, offered(WITH_AGENT, ask=MOUNT), "StoreIntent 30"),
    "its agent may fail, and be kept": (BEGUN, offered(WITH_AGENT, ask=RESERVE), "StoreIntent 30"),
    "handed over by its lock": (IN_SETUP, {"sandbox": BY_LOCK}, "Initialise"),
    "and initialised": (IN_SETUP, {"sandbox": BY_LOCK, "is_set_up": True}, "HandOut"),
    "handed over after its mount": (IN_SETUP, {"sandbox": BY_LOCK, "ask": MOUNT}, "HandOut"),
    "its init is refused": (IN_SETUP, init(REFUSED), "IfUnchanged Abandon"),
    "and it is too late to keep it": (IN_SETUP, init(REFUSED, ask=RESERVE), "IfUnchanged Abandon"),
    "its sandbox has ended before the init": (
        IN_SETUP,
        init(SILENT, sandbox=replace(BY_LOCK, deleting=True), own=SLOW),
        "IfUnchanged Abandon",
    ),
    "its agent has fallen silent": (IN_SETUP, init(SILENT), "AwaitReady 1"),
    "and stays so for the lock's author": (
        IN_SETUP,
        init(SILENT, at=NOW + 30, own=SLOW),
        "IfUnchanged Abandon",
    ),
    "G4: or for another, so it may be in use": (IN_SETUP, init(SILENT, at=NOW + 30), "HandOut"),
    "G4: or it has been paused since": (
        IN_SETUP,
        init(SILENT, sandbox=replace(BY_LOCK, paused=True)),
        "HandOut",
    ),
    "recovered, perhaps before its init": (RECOVERED, {"locked": [BY_LOCK]}, "Initialise"),
    "recovered for another body": (RECOVERED, {"locked": [BY_LOCK], "digest": "x"}, "Answer conflict"),
    "recovered, with no rules in force": (RECOVERED, init(REFUSED, locked=[BY_LOCK]), "Answer unavailable"),
    "recovered, and its step is refused": (
        RECOVERED,
        {"locked": [BY_LOCK], "refusal": FULL},
        "Answer unavailable",
    ),
    "recovered, and only its agent is silent": (
        RECOVERED,
        init(SILENT, locked=[BY_LOCK], are_rules_confirmed=True),
        "Answer served",
    ),
    "its agent is skipped": (BEGUN, offered(WITH_AGENT, ask={"skipInitRuntime": True}), "StoreIntent"),
    "running in setup": (IN_SETUP, {"sandbox": READY}, "SetUp"),
    "just locked, and starting": (BEGUN.locking(SLOW), {"sandbox": STARTING}, "AnnounceSetup"),
    "starting": (IN_SETUP, {"sandbox": STARTING}, "AwaitReady 30"),
    "its agent is not up": (
        IN_SETUP,
        {"sandbox": READY, "agent_failure": AgentFailure("", NOW + 1)},
        "AwaitReady 1",
    ),
    "its agent refused": (
        IN_SETUP,
        {"sandbox": READY, "agent_failure": AgentFailure("", None)},
        "IfUnchanged Abandon",
    ),
    "it cannot start": (IN_SETUP, {"sandbox": BROKEN}, "IfUnchanged Abandon"),
    "not ready in time": (IN_SETUP, {"sandbox": STARTING, "at": NOW + 30}, "IfUnchanged Abandon"),
    "to be reserved": (IN_SETUP, {"sandbox": BROKEN, "ask": RESERVE}, "IfUnchanged KeepFailed"),
    "to be reserved, but deleted": (
        IN_SETUP,
        {"sandbox": replace(READY, deleting=True), "ask": RESERVE},
        "IfUnchanged Abandon",
    ),
    "its own is slow": (
        BEGUN.locking(OWN).setting_up(),
        {"sandbox": STARTING, "at": DEADLINE},
        "IfUnchanged Fail timeout",
    ),
}


@pytest.mark.parametrize("case", TABLE)
def test_next_step(case):
    record, facts, expected = TABLE[case]
    assert in_words(decide(record, **facts)) == expected


def test_g2_a_lock_is_abandoned_unless_it_is_the_intent_or_lost():
    locks = LockHistory()
    assert locks.account(LOCKING, SERVED).abandoned == ()
    assert locks.account(LOCKING, LOCKING.failed(CANCELLED)).abandoned == (INTENT.lock,)
    locks.note_tried(INTENT)
    assert locks.account(None, BEGUN).abandoned == (INTENT.lock,)
    locks.note_lost(INTENT)
    assert locks.account(LOCKING, LOCKING.abandoning()).abandoned == ()


# As the first release's model wrote them.
RELEASED = [
    (
        '{"digest":"d","namespace":"default","pool":"pool","deadline":1800000060.0,"step":"locking","fail'
        'ures":["bad"],"admitted":true,"coldName":"new","coldPlace":["edge","ns"],"intent":{"cluster":"hu'
        'b","namespace":"default","name":"box","uid":"uid-box","version":1,"lock":"L","lockType":"update"'
        ',"readyBy":5.0},"releaseRequested":false,"abandoned":["A"]}'
    ),
    (
        '{"digest":"d","namespace":"default","pool":"pool","deadline":0.0,"failures":["bad"],"admitted":f'
        'alse,"intent":{"cluster":"hub","namespace":"default","name":"box","uid":"uid-box","version":1,"l'
        'ock":"L","lockType":"update","readyBy":5.0},"sandbox":{"id":"6obxbzlqnw23u2777fxv","cluster":"hu'
        'b","namespace":"default","name":"box","pool":"","owner":"alice","claim":"job","state":"running",'
        '"ip":"127.0.0.9","claimedAt":"2027-01-15T08:00:00Z","expiresAt":"2027-01-15T09:00:00Z","labels":'
        '{},"annotations":{}},"metrics":{"retries":1,"waitSeconds":0.0,"pickAndLockSeconds":0.0,"waitRead'
        'ySeconds":0.0,"initRuntimeSeconds":0.0,"volumeMountSeconds":0.0,"retryCostSeconds":0.0,"totalSec'
        'onds":0.0},"releaseRequested":false,"abandoned":["A"]}'
    ),
    (
        '{"digest":"d","namespace":"default","pool":"pool","deadline":0.0,"failures":["bad"],"admitted":f'
        'alse,"coldName":"new","coldPlace":["edge","ns"],"error":{"code":"cancelled","message":"the claim'
        ' was released before it got a sandbox","retryable":false},"releaseRequested":false,"abandoned":['
        '"A"]}'
    ),
    ('{"deadline":0.0,"failures":[],"admitted":false,"releaseRequested":true,"abandoned":[]}'),
]


def test_records_are_stored_as_the_first_release_stored_them():
    intent = INTENT.model_copy(update={"lock": "L", "ready_by": 5.0})
    pending = SPENT.creating(Key("edge", "ns", "new")).locking(intent).with_abandoned(("A",))
    ours = [
        pending,
        pending.served(HELD.summary(NOW)).measured(ClaimMetrics(retries=1)),
        pending.failed(CANCELLED),
        NO_RECORD.released_early(),
    ]
    expected = [json.loads(text) for text in RELEASED]
    expected[1]["sandbox"]["pauseMode"] = "volumes"  # That release ignores a field that it does not know.
    assert [json.loads(record.encode()) for record in ours] == expected
    assert [json.loads(Record.model_validate_json(text).encode()) for text in RELEASED] == [
        json.loads(text) for text in RELEASED
    ]


def test_fields_of_a_newer_release_survive_every_transition():
    new = {"later_field": {"of": [1]}}
    nested = {"intent": new, "sandbox": new | {"size": new}, "metrics": new, "error": CANCELLED.plain() | new}
    stored = Record.model_validate_json(json.dumps(merged(json.loads(RELEASED[1]), new | nested)))
    rewritten = json.loads(LockHistory().account(LOCKING, stored.released_early()).encode())
    assert merged(rewritten, new | nested) == rewritten
    for record in stored.setting_up(), stored.keeping_failed("x"), stored.served(HELD.summary(NOW)):
        assert record.plain()["intent"]["later_field"] == new["later_field"]
    for record in (
        stored.begun("d", "default", "pool", 0),
        stored.waiting(Step.WAITING_FOR_STOCK).creating(WARM.key).locking(INTENT).setting_up(),
        stored.keeping_failed("x").abandoning("y").failed(CANCELLED),
        stored.served(HELD.summary(NOW)).measured(ClaimMetrics()),
    ):
        assert record.model_extra == new


@pytest.mark.parametrize(
    ("message", "wire"),
    [
        (peers.SandboxWritten(cluster="hub", obj={"a": None}), {"wrote": ["hub", {"a": None}]}),
        (peers.SandboxDeleted(sandbox_id="id"), {"deleted": ["id"]}),
        (peers.ClaimCancelled(owner="alice", claim="job"), {"cancelled": ["alice", "job"]}),
        (peers.BatchReleased(owner="alice", batch="b"), {"batch_released": ["alice", "b"]}),
        (
            peers.UnstoredEnding(sandbox_id="id", ended=HELD.summary(NOW)),
            {"unstored_ending": ["id", HELD.summary(NOW).plain()]},
        ),
    ],
)
async def test_peer_messages_keep_their_format_and_ignore_what_a_newer_release_adds(message, wire):
    sent, heard = [], []

    async def publish(_, body):
        sent.append(json.loads(body))

    link = peers.Peers(SimpleNamespace(publish_best_effort=publish))
    link.on(type(message), heard.append)
    await link.tell(message)
    newer = {kind: [*values, "more"] for kind, values in wire.items()} | {"unknown": []}
    link.receive(SimpleNamespace(subject="another", data=json.dumps(newer)))
    assert (sent, heard) == ([wire], [message])

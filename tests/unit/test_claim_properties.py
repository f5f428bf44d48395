"""G1 and G2 for several claimers, through crashes, late writes and lost replies. A seed repeats a run."""

import asyncio
import random
from collections import defaultdict

import pytest

from sandfleet.claimer.model.locks import LockHistory
from sandfleet.claimer.model.request import SubmittedClaim
from sandfleet.claimer.state.peers import SandboxWritten
from sandfleet.kube import HUB, Key
from sandfleet.messages.requests import ClaimRequest
from sandfleet.resources.names import CLAIM_LABEL
from tests.support.claimers import Claimer, Servers, VirtualTimeLoop, merged, now

SEEDS = range(40)


def in_virtual_time(work):
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(asyncio.wait_for(work, 1000))


def claim(name, timeout=30):
    request = ClaimRequest.check({"id": name, "pool": "pool", "timeoutSeconds": timeout})
    return SubmittedClaim("alice", request, "digest", 0, now())


async def check_guarantees(seed):
    dice = random.Random(seed)
    random.seed(seed)  # The stock picks at random.
    servers = Servers(dice, sandboxes=dice.choice((3, 8)), fault_rate=dice.choice((0.1, 0.4, 0.7)))
    claimers, tasks, results = [Claimer(servers) for _ in range(3)], defaultdict(list), []

    async def send(name, timeout):
        await asyncio.sleep(dice.choice((0, 0, 0.03, 8)))
        submitted = claim(name, timeout)
        while True:  # The queue delivers it again until a claimer has answered.
            claimer = dice.choice(claimers)
            tasks[claimer].append(task := asyncio.create_task(claimer.claims.outcome(submitted)))
            await asyncio.wait([task])
            if not task.cancelled():
                return results.append(task.result())

    async def crash():
        await asyncio.sleep(dice.uniform(0, dice.choice((0.1, 2))))
        dead = claimers.pop(dice.randrange(3))
        claimers.append(Claimer(servers))
        servers.caches.remove(dead.cache)
        for task in tasks[dead]:
            task.cancel()

    timeouts = {f"job-{number}": dice.choice((0, 1, 30)) for number in range(4)}
    await asyncio.gather(*(send(*each) for each in [*timeouts.items()] * 3), *(crash() for _ in range(4)))
    servers.fault_rate = 0
    await asyncio.sleep(60)
    survivor = Claimer(servers)
    # A write that landed after its caller gave up may have left a claim pending.
    results += [await survivor.claims.outcome(claim(name, timeouts[name])) for name in list(timeouts)[:2]]
    await asyncio.sleep(60)
    for key in survivor.cache.keys():  # noqa: SIM118
        await survivor.collector.reconcile(key)

    assert {result.error.code for result in results if result.error} <= {"timeout", "no_stock"}
    handed_out = {(result.sandbox.name, result.id) for result in results if result.sandbox}
    labels = {name: obj["metadata"]["labels"] for name, obj in servers.objects.items()}
    locked = {(name, each[CLAIM_LABEL]) for name, each in labels.items() if CLAIM_LABEL in each}
    assert len({name for name, _ in handed_out}) == len(handed_out), "G1: a sandbox went to two claims"
    assert len({job for _, job in handed_out}) == len(handed_out), "G2: a claim got two sandboxes"
    assert handed_out <= locked, "G1: a sandbox that was handed out was taken or deleted"
    assert len({job for _, job in locked}) == len(locked), "G2: a claim keeps a second sandbox locked"
    assert locked == handed_out, "G2: a sandbox stays locked for a claim that never got it"


def test_g1_g2_hold_through_crashes_late_writes_and_lost_replies():
    for seed in SEEDS:
        print("seed", seed)
        in_virtual_time(check_guarantees(seed))


def _unguarded_patch(patch, self, name, body, _):
    return patch(self, name, body, None)


def _unguarded_store(store, self, subject, body, _):
    return store(self, subject, body, self.records.get(subject, (None, 0))[1])


def _never_abandoned(*_):
    return False


def _never_accounted(_, __, ___, after):
    return after


@pytest.mark.parametrize(
    ("owner", "guard", "without", "broken"),
    [
        (Servers, "guarded_patch", _unguarded_patch, "G1"),
        (Servers, "compare_and_set", _unguarded_store, "G2"),
        (LockHistory, "is_abandoned", _never_abandoned, "G2"),
        (LockHistory, "account", _never_accounted, "G2"),
    ],
)
def test_the_check_fails_once_a_guard_is_taken_away(monkeypatch, owner, guard, without, broken):
    real = getattr(owner, guard)
    monkeypatch.setattr(owner, guard, lambda *args: without(real, *args))
    with pytest.raises(AssertionError, match=broken):
        for seed in SEEDS:
            in_virtual_time(check_guarantees(seed))


def test_a_warm_claim_takes_three_round_trips():
    async def calls():
        servers = Servers(random.Random(0), sandboxes=1, fault_rate=0)
        assert (await Claimer(servers).claims.outcome(claim("job"))).status == "claimed"
        return servers.calls

    assert in_virtual_time(calls()) == ["store", "patch", "store"]


@pytest.mark.parametrize("is_cut_down", [False, True])
def test_a_peers_copy_never_shadows_the_real_object(is_cut_down):
    async def cached():
        servers = Servers(random.Random(0), sandboxes=1, fault_rate=0)
        claimer = Claimer(servers)
        real = servers.guarded_patch("s0", {"spec": {"volumeClaimTemplates": [{}]}}, None)
        sent = merged(real, {"kind": None, "spec": {"volumeClaimTemplates": None}}) if is_cut_down else real
        claimer.index.on_written_by_peer(SandboxWritten(cluster=HUB, obj=sent))
        await asyncio.sleep(5)
        return claimer.cache.get(Key(HUB, "default", "s0"))

    assert in_virtual_time(cached()).has_volumes

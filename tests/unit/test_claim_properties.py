"""G1 and G2 for several claimers through crashes, lost replies, cancellations and the loss of NATS's data."""

import asyncio
import contextlib
import random
from collections import defaultdict

import pytest

from sandfleet.bus import BusError
from sandfleet.claimer.model.locks import LockHistory
from sandfleet.claimer.model.request import SubmittedClaim
from sandfleet.claimer.state.peers import SandboxWritten
from sandfleet.kube import HUB, Key, KubeError
from sandfleet.messages.requests import ClaimRequest, ReleaseRequest
from sandfleet.resources.names import CLAIM_LABEL
from tests.support.claimers import Claimer, Servers, VirtualTimeLoop, merged, now

CRASH_SEEDS, LOSS_SEEDS = range(1, 60, 2), range(0, 30, 2)
# Warm stock only, a sandbox that needs setup, or a new sandbox.
OPTIONS = ({}, {"speculate": True}, {"createOnNoStock": True})


def in_virtual_time(work):
    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(asyncio.wait_for(work, 1000))


def claim(name, **options):
    request = ClaimRequest.check({"id": name, "pool": "pool", "timeoutSeconds": 30, **options})
    return SubmittedClaim("alice", request, "digest", 0, now())


async def check_guarantees(seed, options=OPTIONS):
    """A seed repeats a run. An even one loses NATS's data, and an odd one crashes claimers and cancels.

    They are kept apart because a lock that NATS has lost is known only to the run that sent it.
    """
    dice, loses_data = random.Random(seed), seed % 2 == 0
    random.seed(seed)  # The stock picks at random.
    servers = Servers(
        dice,
        sandboxes=dice.choice((0, 3, 8)),
        starting=dice.choice((0, 4)),
        fault_rate=dice.choice((0.1, 0.4, 0.7)),
    )
    claimers, tasks, results = [Claimer(servers) for _ in range(3)], defaultdict(list), []

    async def send(name):
        await asyncio.sleep(dice.choice((0, 0, 0.03, 8)))
        submitted = claim(name, **jobs[name])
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

    async def cancel(name):
        await asyncio.sleep(dice.uniform(0, dice.choice((0.1, 3))))
        with contextlib.suppress(BusError, KubeError):
            await dice.choice(claimers).releases.cancel_if_pending(claim(name).key)

    async def lose_data():
        await asyncio.sleep(dice.uniform(0, 0.3))
        servers.records.clear()
        servers.prefix += "-new"
        for claimer in claimers:
            claimer.records.close()
            asyncio.get_running_loop().call_later(dice.uniform(0.02, 0.5), claimer.reconnect)

    timeouts = (30,) if loses_data else (0, 1, 30)
    jobs = {f"job-{n}": dice.choice(options) | {"timeoutSeconds": dice.choice(timeouts)} for n in range(4)}
    cancelled = [] if loses_data else dice.sample(list(jobs), dice.choice((0, 2)))
    faults = [lose_data()] if loses_data else [*(crash() for _ in range(4)), *map(cancel, cancelled)]
    await asyncio.gather(*map(send, list(jobs) * 3), *faults)
    servers.fault_rate = 0
    await asyncio.sleep(60)
    survivor = Claimer(servers)
    # A write that landed after its caller gave up may have left a claim pending.
    results += [await survivor.claims.outcome(claim(name, **jobs[name])) for name in list(jobs)[:2]]
    await asyncio.sleep(60)
    for key in survivor.cache.keys():  # noqa: SIM118
        await survivor.collector.reconcile(key)

    assert {result.error.code for result in results if result.error} <= {
        "timeout",
        "no_stock",
        "setup_failed",
        "cancelled",
    }
    handed_out = {(result.sandbox.name, result.id) for result in results if result.sandbox}
    labels = {name: obj["metadata"]["labels"] for name, obj in servers.objects.items()}
    locked = {(name, each[CLAIM_LABEL]) for name, each in labels.items() if CLAIM_LABEL in each}
    assert len({name for name, _ in handed_out}) == len(handed_out), "G1: a sandbox went to two claims"
    assert len({job for _, job in handed_out}) == len(handed_out), "G2: a claim got two sandboxes"
    kept = {(name, job) for name, job in handed_out if job not in cancelled}
    assert kept <= locked, "G1: a sandbox that was handed out was taken or deleted"
    assert len({job for _, job in locked}) == len(locked), "G2: a claim keeps a second sandbox locked"
    assert locked <= handed_out, "G2: a sandbox stays locked for a claim that never got it"


def test_g1_g2_hold_through_crashes_lost_replies_cancellations_and_loss_of_data():
    for seed in *CRASH_SEEDS, *LOSS_SEEDS:
        print("seed", seed)
        in_virtual_time(check_guarantees(seed))


def _unguarded_patch(patch, self, name, body, _):
    return patch(self, name, body, None)


def _unguarded_store(store, self, subject, body, _):
    return store(self, subject, body, self.records.get(subject, (None, 0))[1])


def _never_abandoned(*_):
    return False


def _never_noted(*_):
    pass


def _never_accounted(_, locks, __, after):
    locks._tried.clear()  # Or the runs would repair the record for ever.
    return after


@pytest.mark.parametrize(
    ("owner", "guard", "without", "broken", "seeds"),
    [
        (Servers, "guarded_patch", _unguarded_patch, "G1", CRASH_SEEDS),
        (Servers, "compare_and_set", _unguarded_store, "G2", CRASH_SEEDS),
        (LockHistory, "is_abandoned", _never_abandoned, "G2", CRASH_SEEDS),
        (LockHistory, "account", _never_accounted, "G2", CRASH_SEEDS),
        (LockHistory, "note_tried", _never_noted, "G2", LOSS_SEEDS),
    ],
)
def test_the_check_fails_once_a_guard_is_taken_away(monkeypatch, owner, guard, without, broken, seeds):
    real = getattr(owner, guard)
    monkeypatch.setattr(owner, guard, lambda *args: without(real, *args))
    with pytest.raises(AssertionError, match=broken):
        for seed in seeds:  # Warm only, since a failed setup that is never abandoned is resumed for ever.
            in_virtual_time(check_guarantees(seed, OPTIONS[:1]))


@pytest.mark.parametrize(("sent_again", "outcome"), [(False, ("cancelled", 0)), (True, (None, 1))])
def test_g2_a_slow_copy_that_outlasts_its_sandbox_and_its_record_takes_no_other(sent_again, outcome):
    async def error_and_locks():
        servers = Servers(random.Random(0), sandboxes=2, fault_rate=0)
        quick, slow, submitted = Claimer(servers), Claimer(servers), claim("job")
        await quick.claims.outcome(submitted)
        await quick.releases.release("alice", ReleaseRequest(claim="job"))
        await asyncio.sleep(5)
        servers.records.clear()

        result = await slow.claims.outcome(claim("job") if sent_again else submitted)

        locks = sum(CLAIM_LABEL in obj["metadata"]["labels"] for obj in servers.objects.values())
        return result.error and result.error.code, locks

    assert in_virtual_time(error_and_locks()) == outcome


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

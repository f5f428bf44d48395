"""G14 for several claimers through crashes, late pushes, lagging caches and the loss of NATS's data."""

import asyncio
import contextlib
import random
from collections import defaultdict
from functools import partial
from types import SimpleNamespace

import pytest

from sandfleet.claimer.allocation.outcomes import Outcomes
from sandfleet.claimer.allocation.setup import Setup
from sandfleet.claimer.model.request import SubmittedClaim
from sandfleet.claimer.network import denials, pusher
from sandfleet.claimer.network.configuration import SANDBOX_VERSION, Layers, policy_stamp
from sandfleet.claimer.network.keeper import VERIFY_SECONDS, FirewallKeeper
from sandfleet.egress import caller
from sandfleet.egress.caller import FirewallError, FirewallRefused
from sandfleet.kube import HUB, Key, KubeError
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.network import NetworkRules
from sandfleet.messages.network_verbs import DenialsReply
from sandfleet.messages.requests import ClaimRequest
from sandfleet.resources.names import NETWORK_ANNOTATION
from sandfleet.resources.sandboxes.network_rules import stored_form
from tests.support.claimers import Claimer, Servers, VirtualTimeLoop, nothing, now, returning

SEEDS = range(24)
ADDRESSES = ("192.0.2.1", "192.0.2.2")  # So few that an update often goes back to earlier rules.
POLICY = [{"action": "deny", "ranges": ["198.51.100.1"], "source": "policy"}]


class Firewall:
    """A firewall's side of the wire protocol. It notes each push that breaks a promise."""

    def __init__(self, uid):
        self.status, self.chains = {"podUid": uid, "revision": 0, "stamp": {}}, [[]]
        self.promised, self.breaches = None, []

    def take(self, push):
        is_current = push.get("replaces") == self.status["revision"]
        if is_taken := is_current if "replaces" in push else not self.is_older(push["stamp"]):
            self.status = self.status | {"revision": self.status["revision"] + 1, "stamp": push["stamp"]}
            self.chains = push["configuration"]["chains"]
            self.check()
        return is_taken, self.status

    def is_older(self, stamp):
        return any(stamp.get(key, -1) < version for key, version in self.status["stamp"].items())

    @property
    def denied(self):
        return self.chains[-1][0]["ranges"][0] if self.chains[-1] else None

    def check(self):
        if self.promised and self.denied not in self.promised:
            self.breaches.append((self.denied, self.promised))


class Fleet:
    def __init__(self, dice, fault_rate):
        self.dice, self.servers = dice, Servers(dice, sandboxes=3, fault_rate=fault_rate)
        self.firewalls = {name: Firewall(name) for name in self.servers.objects}
        self.policy, self.tasks = {}, defaultdict(list)
        for name in self.firewalls:
            shown = {"boundary": {}, "podIP": name, "podUID": name}
            self.servers.guarded_patch(name, {"spec": {"firewall": {}}, "status": {"firewall": shown}}, None)
        self.claimers = [self.new_claimer() for _ in range(3)]

    @contextlib.asynccontextmanager
    async def connect(self, _, uid, dial):
        async def push(_, body):
            is_taken, connection.status = await call(partial(self.firewalls[uid].take, body))
            return is_taken

        call = partial(self.servers.call, "firewall", no_answer=FirewallError("lost"))
        connection = SimpleNamespace(push=push, status=await call(lambda: self.firewalls[uid].status))
        yield connection

    def new_claimer(self):
        async def layers(sandbox, *, live):
            policy = self.policy if live else claimer.policy
            stamp = {SANDBOX_VERSION: sandbox.version, **policy_stamp(policy)}
            return Layers(sandbox.firewall.boundary, sandbox.network, stamp, [POLICY] if policy else [])

        claimer, events = Claimer(self.servers), SimpleNamespace(emit=lambda *_, **__: None)
        claimer.policy, claimer.pusher.sources = self.policy, SimpleNamespace(layers=layers)
        claimer.pusher.keys = SimpleNamespace(signer=nothing, secret=partial(returning, b""))
        claimer.keeper = FirewallKeeper(claimer.index, claimer.pusher, events, now)
        due = {key: asyncio.Event() for key in claimer.keeper.keys()}  # noqa: SIM118
        claimer.keeper.due.connect(lambda key: due[key].set())
        claimer.keeper.due_within.connect(lambda key, wait: loop.call_later(wait, due[key].set))
        claimer.cache.on_change(claimer.pusher.on_sandbox_change)
        claimer.cache.on_change(claimer.keeper.on_sandbox_change)

        async def keep(key):
            while True:
                due[key].clear()
                again_at = await claimer.keeper.reconcile(key)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(due[key].wait(), again_at and again_at - now() + 0.001)

        loop = asyncio.get_running_loop()
        self.tasks[claimer] += [asyncio.create_task(keep(key)) for key in due]
        return claimer

    async def on_any_claimer(self, work):
        """None if that claimer has died meanwhile."""
        claimer = self.dice.choice(self.claimers)
        self.tasks[claimer].append(task := asyncio.create_task(work(claimer)))
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    async def claim(self, name, **fields):
        request = ClaimRequest.check({"id": name, "pool": "pool", **fields})
        claim = SubmittedClaim("alice", request, "digest", 0, now())
        return await self.on_any_claimer(lambda claimer: claimer.claims.outcome(claim))

    async def use(self, name):
        while not (result := await self.claim(name, network={"denyOut": [ADDRESSES[0]]})):
            pass
        if result.error:
            return 0
        firewall, key = self.firewalls[result.sandbox.name], Key(HUB, "default", result.sandbox.name)
        firewall.promised = {ADDRESSES[0]}
        firewall.check()
        for address in self.dice.choices(ADDRESSES, k=6):
            firewall.promised = firewall.promised | {address}
            if await self.on_any_claimer(partial(self.update, key, address)):
                firewall.promised = {address}
                firewall.check()
        return 1

    async def update(self, key, address, claimer):
        patch = {"annotations": {NETWORK_ANNOTATION: stored_form(NetworkRules(deny_out=[address]))}}
        with contextlib.suppress(KubeError, SandfleetError):
            sandbox = await claimer.cache.get_live(key)
            if sandbox and (written := await claimer.writer.write(key, sandbox.version, {"metadata": patch})):
                await claimer.pusher.enforce(written, 10)
                return True
        return False

    async def crash(self):
        await asyncio.sleep(self.dice.uniform(0, self.dice.choice((0.1, 2))))
        dead = self.claimers.pop(self.dice.randrange(3))
        self.claimers.append(self.new_claimer())
        self.servers.caches.remove(dead.cache)
        for task in self.tasks[dead]:
            task.cancel()

    async def lose_records(self):
        """Just when a claimer has locked a sandbox, and dies."""
        while not any("sandfleet.io/network" in str(obj) for obj in self.servers.objects.values()):
            await asyncio.sleep(0.002)
        self.servers.records.clear()
        dead, self.claimers = self.claimers, [self.new_claimer() for _ in range(3)]
        for claimer in dead:
            self.servers.caches.remove(claimer.cache)
            for task in self.tasks[claimer]:
                task.cancel()

    async def create_and_delete_policy(self):
        def hear(claimer):
            claimer.policy = self.policy
            claimer.keeper.review_all()

        for policy in ({"policy": 1}, {}):
            await asyncio.sleep(self.dice.uniform(0, 1))
            self.policy = policy
            for claimer in self.claimers:
                asyncio.get_running_loop().call_later(self.dice.uniform(0, 1), hear, claimer)


def run(monkeypatch, seed, scenario, fault_rate):
    async def main():
        random.seed(seed)
        fleet = Fleet(random.Random(seed), fault_rate)
        monkeypatch.setattr(caller, "connect", fleet.connect)
        return await scenario(fleet)

    with asyncio.Runner(loop_factory=VirtualTimeLoop) as runner:
        return runner.run(asyncio.wait_for(main(), 5000))


def served_claims(monkeypatch):
    async def scenario(fleet, seed):
        await asyncio.sleep(0.5)
        faults = [fleet.crash() for _ in range(3)] if seed % 3 else [fleet.lose_records()]
        *_, first, second = await asyncio.gather(
            *faults, fleet.create_and_delete_policy(), fleet.use("a"), fleet.use("b")
        )
        fleet.servers.fault_rate = 0
        await asyncio.sleep(VERIFY_SECONDS + 20)
        for name, obj in fleet.servers.objects.items():
            firewall, stored = fleet.firewalls[name], obj["metadata"].get("annotations", {})
            assert not firewall.breaches, f"G14, with seed {seed}: other rules than a reply had promised"
            assert firewall.chains[:-1] == [], f"with seed {seed}, a deleted policy stays in force"
            assert (firewall.denied or "nothing") in stored.get(NETWORK_ANNOTATION, "nothing"), seed
        return first + second

    return sum(run(monkeypatch, seed, partial(scenario, seed=seed), (0.05, 0.3)[seed % 2]) for seed in SEEDS)


def test_g14_rules_are_in_force_from_each_reply_and_no_late_push_undoes_them(monkeypatch):
    assert served_claims(monkeypatch) > len(SEEDS)


def test_a_claimer_that_has_yet_to_hear_of_a_deletion_cannot_bring_the_policy_back(monkeypatch):
    async def scenario(fleet):
        late = fleet.claimers[0]
        await asyncio.sleep(5)
        late.policy = {"deleted": 1}
        fleet.servers.calls.clear()
        for sandbox in late.cache.values():
            await late.pusher.push(sandbox)
        return [firewall.chains[:-1] for firewall in fleet.firewalls.values()], set(fleet.servers.calls)

    # Nor does a change of policies cost a read of each Sandbox.
    assert run(monkeypatch, 0, scenario, 0) == ([[], [], []], {"firewall"})


def test_a_firewall_that_stays_out_of_reach_is_tried_ever_less_often(monkeypatch):
    tries = []

    def refuse(_, uid, dial):
        tries.append((now(), uid))
        raise FirewallError("nothing listens")

    async def scenario(fleet):
        monkeypatch.setattr(caller, "connect", refuse)
        await asyncio.sleep(900)
        recent = sum(at > now() - 300 for at, _ in tries)
        return recent / len(fleet.claimers) / len(fleet.firewalls)

    assert 9 <= run(monkeypatch, 0, scenario, 0) <= 11


def test_sandboxes_that_are_denied_all_the_time_cost_a_bounded_rate_and_starve_no_other_owner(monkeypatch):
    polls = []

    async def read(pod, **_):
        polls.append(pod)
        return DenialsReply(denials=[])

    def sandbox(name, owner):
        about = {"owner": owner}.copy
        return SimpleNamespace(id=name, firewall_pod=name, holder=True, handed_out=True, about=about)

    async def scenario(_):
        reader = denials.Denials(None, None, None, asyncio.create_task, now)
        reader.read = read
        for each in (*(sandbox(f"noisy-{n}", "alice") for n in range(1000)), sandbox("other", "bob")):
            reader.on_sandbox_change(None, each)
        await asyncio.sleep(6)

    run(monkeypatch, 0, scenario, 0)
    assert len(polls) <= 6.1 * denials.POLLS_PER_SECOND and polls.count("other") >= 4


async def _unconfirmed(_, run, __):
    run.seen.are_rules_confirmed = True


@pytest.mark.parametrize(
    ("owner", "guard", "without"),
    [
        (Firewall, "is_older", lambda *_: False),
        (Setup, "confirm_rules", _unconfirmed),
        (Outcomes, "_why_unconfined", nothing),
        (pusher, "is_covered", lambda _, in_force: bool(in_force)),
    ],
)
def test_the_check_fails_once_a_guard_is_taken_away(monkeypatch, owner, guard, without):
    monkeypatch.setattr(owner, guard, without)
    with pytest.raises(AssertionError, match="G14"):
        served_claims(monkeypatch)


@pytest.mark.parametrize(("network", "calls"), [(None, 0), ({}, 0), ({"allowInternetAccess": False}, 2)])
def test_a_warm_claim_stays_one_write_and_pushes_only_what_changes(monkeypatch, network, calls):
    async def scenario(fleet):
        await asyncio.sleep(5)
        fleet.servers.calls.clear()
        assert (await fleet.claim("job", network=network)).status == "claimed"
        return list(fleet.servers.calls)

    assert run(monkeypatch, 0, scenario, 0) == ["store", "patch", *["firewall"] * calls, "store"]


def test_g14_a_claim_gives_up_a_sandbox_whose_firewall_does_not_answer(monkeypatch):
    async def scenario(fleet):
        def refuse(*_, dial):
            raise FirewallError("nothing listens")

        monkeypatch.setattr(caller, "connect", refuse)
        return await fleet.claim("job", network={"allowInternetAccess": False}), len(fleet.servers.objects)

    result, left = run(monkeypatch, 0, scenario, 0)

    assert (result.error.code, result.sandbox, left) == ("setup_failed", None, 1)
    assert "rules are not in force: nothing listens (2 sandboxes were tried)" in result.error.message


def test_g14_rules_that_cannot_be_pushed_close_the_sandbox_until_others_come(monkeypatch):
    def take(firewall, push, take=Firewall.take):
        if ADDRESSES[1] in str(push):
            raise FirewallRefused("too large")
        return take(firewall, push)

    async def scenario(fleet):
        name, seen = (await fleet.claim("job")).sandbox.name, []
        for address in reversed(ADDRESSES):
            is_done = await fleet.update(Key(HUB, "default", name), address, fleet.claimers[0])
            await asyncio.sleep(20)
            seen.append(
                (is_done, [rule["ranges"] for chain in fleet.firewalls[name].chains for rule in chain])
            )
        return seen

    monkeypatch.setattr(Firewall, "take", take)
    assert run(monkeypatch, 0, scenario, 0) == [(False, [["0.0.0.0/0", "::/0"]]), (True, [[ADDRESSES[0]]])]

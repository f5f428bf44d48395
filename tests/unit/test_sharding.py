"""Buckets, generated children, overlaps, and rollouts in any order of events."""

import itertools
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandfleet.kube import Key
from sandfleet.messages.shards import Report, service_lock, shard_lock
from sandfleet.resources import conditions
from sandfleet.resources.sharding.ledger import Ledger
from sandfleet.resources.sharding.slices import BUCKET_LABEL, IDLE, PROXY_LABEL, bucket_of, slice_for
from sandfleet.shard_proxy.replica import after_receiving
from sandfleet.sharder.acceptance import accept
from sandfleet.sharder.configs import POD_NAME_LABEL, Config, Invalid, shards_of
from sandfleet.sharder.overlap import overlap
from sandfleet.sharder.rollout import plan
from sandfleet.sharder.snapshot import Heard, Pod, RolloutSnapshot, entry_id
from sandfleet.sharder.status import rows_of, status_of

NAMESPACES = ["", *(f"ns-{number}" for number in range(200))]
LOCKED = {"controller": {"leaderElectionName": "lock"}}


def config(name="it", version=1, **spec):
    metadata = {"namespace": "ops", "name": name, "uid": name, "resourceVersion": version, "generation": 1}
    return Config.read("hub", {"metadata": metadata, "spec": spec})


def root(size, replicas=1, **more):
    auto = {"shardingSize": size, "everyShardReplicas": replicas}
    return config(root={"auto": auto, "targetStatefulSet": "op", **more}, **LOCKED)


def limits(*buckets, resources=None, **labels):
    in_buckets = (
        [{"key": BUCKET_LABEL, "operator": "In", "values": list(map(str, buckets))}] if buckets else []
    )
    related = {"relateResources": [{"apiGroups": [""], "resources": resources}]} if resources else {}
    return [{"selector": {"matchExpressions": in_buckets, "matchLabels": labels}, **related}]


def owned_by(spec):
    part = slice_for(spec.limits, "", "pods")
    return {namespace for namespace in NAMESPACES if part.holds(namespace)}


def test_buckets_never_change_and_numbered_names_spread():
    assert [bucket_of(name) for name in ("", "default", "kube-system")] == [3, 23, 8]
    quarters = Counter(bucket_of(f"ns-{number}") // 8 for number in range(1000))
    assert max(quarters.values()) < 290


canaries = st.fixed_dictionaries(
    {"replicas": st.integers(0, 2)},
    optional={
        "inNamespaces": st.lists(st.sampled_from(NAMESPACES[1:]), min_size=1, max_size=30),
        "inShardHash": st.lists(st.integers(0, 31).map(str), min_size=1, max_size=32),
    },
)


@pytest.mark.parametrize("size", range(1, 33))
@settings(derandomize=True, max_examples=8, deadline=None)
@given(replicas=st.integers(1, 3), canary=st.just({}) | canaries)
def test_every_namespace_and_every_ordinal_has_exactly_one_shard(size, replicas, canary):
    names, buckets = canary.get("inNamespaces"), canary.get("inShardHash")
    taken = (
        {n for n in names or NAMESPACES if not buckets or str(bucket_of(n)) in buckets}
        if names or buckets
        else ()
    )
    if canary.get("replicas") and not taken:
        with pytest.raises(Invalid, match="canary"):
            shards_of(root(size, replicas, canary=canary))
        return
    shards = shards_of(root(size, replicas, canary=canary))
    assert sorted(name for shard in shards for name in owned_by(shard.spec)) == sorted(NAMESPACES)
    members = canary.get("replicas", 0) + size * replicas
    assert [ordinal for shard in shards for ordinal in shard.ordinals] == list(range(members))
    if canary.get("replicas"):
        assert owned_by(shards[0].spec) == taken
    else:
        assert all(owned_by(shard.spec) for shard in shards)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({}, "give spec.limits"),
        ({"root": {}}, "shardingSize from 1 to 32"),
        ({"root": {"auto": {"shardingSize": 32, "everyShardReplicas": 9}}}, "256 replicas"),
        ({"limits": limits(32)}, "nothing can match"),
        (root(2, resourceSelector=limits(32)).spec, "resourceSelector has a selector that nothing can match"),
        (root(2, targetStatefulSet="My Op").spec, "targetStatefulSet: 'My Op'"),
        (root(32, 7, canary={"replicas": 1, "inNamespaces": NAMESPACES[1:]}).spec, "too long"),
        ({"limits": limits(resources=["Pods"])}, "plural in lower case"),
        ({"limits": limits(resources=["*", "pods"])}, "only entry"),
        ({"limits": limits(resources=["pods"]) * 2}, "names pods twice"),
        ({"limits": limits(**{"a b": "c"})}, "key 'a b'"),
        ({"limits": limits(1), "controller": {"leaderElectionName": ""}}, "leaderElectionName"),
    ],
)
def test_an_invalid_config_names_its_cause(spec, message):
    with pytest.raises(Invalid, match=message):
        shards_of(config(**spec))


@pytest.mark.parametrize(
    ("first", "second", "shared"),
    [
        (limits(1, 2), limits(2, 3), "bucket 2"),
        (limits(1), limits(2), None),
        (limits(tier="a"), limits(tier="b"), None),
        (limits(1, tier="a"), limits(1, zone="b"), "bucket 1"),
        (limits(1, resources=["pods"]), limits(2, resources=["pods"]), None),
        (limits(1, resources=["pods"]), limits(2, resources=["secrets"]), "pods in bucket 1"),
        (limits(**{"ctrlmesh.kusionstack.io/namespace": "default"}), limits(23), "namespace default"),
        (limits(**{"ctrlmesh.kusionstack.io/namespace": "default"}), limits(22), None),
    ],
)
def test_overlaps(first, second, shared):
    assert overlap(*(shards_of(config(limits=each))[0].spec for each in (first, second))) == shared


def test_two_configs_can_trade_buckets_and_one_that_overlaps_keeps_what_it_had():
    def pair(first, second):
        return [
            config("a", 2, limits=limits(first), **LOCKED),
            config("b", 1, limits=limits(second), **LOCKED),
        ]

    before, faults = accept(pair(1, 2), {})
    assert (faults, accept(pair(2, 1), before)[1]) == ({}, {})
    kept, faults = accept(pair(1, 1), before)
    assert (kept, list(faults)) == (before, ["b"])
    assert accept([config(name, limits=limits(1)) for name in "ab"], {})[1] == {}


def test_the_largest_root_is_valid():
    assert len(shards_of(root(32, 8, resourceSelector=limits(resources=["pods", "services"])))) == 32


def settled(configs, reports, ledger=None, pods=(), now=1000):
    """After members that load what they can have had a few turns."""
    ledger = (ledger or Ledger()).model_copy(update={"accepted": accept(configs, {})[0]})
    for _ in range(4):
        heard = {entry_id(report): Heard(report, now) for report in reports}
        picture = RolloutSnapshot(now=now, heard=heard, pods={pod.uid: pod for pod in pods})
        outcome = plan(ledger, picture)
        ledger = outcome.ledger
        for report in reports:
            if (granted := ledger.entries[entry_id(report)].granted) and (
                report.service or not report.current
            ):
                report.current, report.expected_hash = granted, granted.hash
    return outcome, picture


def replica(service, ordinal, name="it"):
    member = f"{service}-{ordinal}"
    return Report(
        namespace="ops", member=member, incarnation=member, service=service, config=name, ordinal=ordinal
    )


def proxied(name, workload=None):
    labels = {PROXY_LABEL: "true", POD_NAME_LABEL: name}
    pod = Pod(Key("hub", "ops", name), name, 1, labels, "Running", False, 0, workload)
    return pod, Report(namespace="ops", member=name, incarnation=name, pod_uid=name)


@pytest.mark.parametrize(
    ("others", "message"),
    [
        ([replica("a", 1)], "every replica enforces its spec"),
        ([replica("a", 1), replica("b", 0)], "no b runs for it-2-normal"),
        ([replica("a", 1, "typo")], "a-1 has --sharding-config typo, which gives no shards"),
    ],
)
def test_status_tells_of_a_service_that_leaves_a_shard_unserved(others, message):
    declared = root(2)
    outcome, picture = settled([declared], [replica("a", 0), *others])
    status = status_of(declared, outcome.ledger.accepted["it"], rows_of(outcome, picture), None, picture.now)
    assert message in "\n".join([conditions.find(status, "Ready")["message"], *status.get("blockers", ())])


def test_a_pod_that_reports_and_never_acknowledges_is_named_and_then_deleted():
    pod, report = proxied("op-0")
    ledger = settled([root(1)], [report], pods=[pod])[0].ledger
    seen = []
    for now in (2000, 2010, 2060):
        outcome, _ = settled([root(2)], [report], ledger, [pod], now)
        ledger = outcome.ledger
        seen.append((outcome.blockers.get(pod.uid), [deletion.pod for deletion in outcome.deletions]))
    blocker = "op-0 does not acknowledge its spec; it is deleted after 60 s"
    assert seen == [(None, []), (blocker, []), (None, [pod])]


@pytest.mark.parametrize(("workload", "served"), [(None, 2), ("op", 1)])
def test_pods_of_two_operators_wait_for_each_other_only_within_one_workload(workload, served):
    pods, reports = zip(*(proxied(name, workload) for name in ("op-a", "op-b")), strict=True)
    configs = [config(p.uid, limits=limits(1), selector={"matchLabels": p.labels}) for p in pods]
    settled(configs, reports, pods=pods)
    assert sum(bool(report.current) for report in reports) == served


class Simulation:
    """Replicas that act in any order, some of them frozen, around a sharder that keeps only its ledger."""

    def __init__(self, seed, service):
        self.random, self.service, self.now = random.Random(seed), service, 1000.0
        self.ledger, self.heard, self.since, self.holders = Ledger(), {}, self.now, {}
        self.ids, self.frozen, self.doomed = itertools.count(), set(), set()
        self.members = [self.new_member(ordinal) for ordinal in range(5)]
        self.orders = {}
        self.reconfigure()

    def new_member(self, ordinal):
        id_ = f"id-{next(self.ids)}"
        place = {"config": "it", "ordinal": ordinal, "service": "svc"} if self.service else {"pod_uid": id_}
        return Report(namespace="ops", member=f"op-{ordinal}", incarnation=id_, identity=id_, **place)

    def reconfigure(self):
        canary = self.random.choice([{}, {"replicas": 1, "inNamespaces": NAMESPACES[1:9]}])
        declared = root(*self.random.choice([(1, 4), (2, 2), (3, 1), (4, 1)]), canary=canary)
        self.configs = [] if self.service and self.random.random() < 0.15 else [declared]

    def lock_of(self, spec):
        lock = service_lock("svc") if self.service else "lock"
        return shard_lock(lock, spec.shard) if spec.shard else lock

    def release(self, member):
        self.holders = {lock: holder for lock, holder in self.holders.items() if holder != member.identity}

    def replace(self, ordinal):
        self.release(self.members[ordinal])
        self.members[ordinal] = self.new_member(ordinal)
        self.frozen.discard(ordinal)

    def report(self, ordinal):
        member = self.members[ordinal]
        self.heard[entry_id(member)] = Heard(member, self.now)
        if (entry := self.ledger.entries.get(entry_id(member))) and entry.granted:
            self.orders[member.identity] = entry.granted
            told = member.model_copy(update={"expected_hash": entry.granted.hash})
            self.members[ordinal] = told if self.service else after_receiving(member, entry.granted)

    def load(self, ordinal):
        member = self.members[ordinal]
        if self.service and (spec := self.orders.get(member.identity)) and spec != member.current:
            self.release(member)
            self.members[ordinal] = member.model_copy(update={"current": spec})

    def campaign(self, ordinal):
        member = self.members[ordinal]
        entry = self.ledger.entries.get(entry_id(member))
        if member.current not in (None, IDLE) and (
            not self.service or (entry and entry.may_lead_with(member.current))
        ):
            self.holders.setdefault(self.lock_of(member.current), member.identity)

    def reconcile(self):
        pods = {
            member.pod_uid: Pod(
                Key("hub", "ops", member.member),
                member.pod_uid,
                1,
                {PROXY_LABEL: "true", POD_NAME_LABEL: member.member},
                "Running",
                member.pod_uid in self.doomed,
                self.now,
            )
            for member in self.members
            if member.pod_uid
        }
        picture = RolloutSnapshot(
            now=self.now,
            heard=self.heard,
            pods=pods,
            holders=self.holders,
            listening_since=self.since,
            patience=20,
        )
        accepted, _ = accept(self.configs, self.ledger.accepted)
        self.outcome = plan(self.ledger.model_copy(update={"accepted": accepted}), picture)
        self.ledger = self.outcome.ledger
        self.doomed |= {deletion.pod.uid for deletion in self.outcome.deletions}

    def step(self, *, faults):
        self.now += 0.2
        ordinal, chance = self.random.randrange(5), self.random.random()
        if faults and chance < 0.01:
            self.reconfigure()
        elif faults and chance < 0.015:
            self.heard, self.since = {}, self.now
        elif faults and chance < 0.025:
            self.frozen ^= {ordinal}
        elif (faults and chance < 0.03) or (self.members[ordinal].pod_uid in self.doomed and chance < 0.3):
            self.replace(ordinal)
        elif chance > 0.8:
            self.reconcile()
        elif ordinal in self.frozen:
            self.release(self.members[ordinal])
        else:
            self.random.choice([self.report, self.report, self.load, self.campaign])(ordinal)

    def at_work(self):
        """Our services work only as leaders. A proxy's operator might at any time."""
        working = [
            m for m in self.members if m.current and (not self.service or m.identity in self.holders.values())
        ]
        return (
            [member.current for member in working]
            if self.service
            else list({m.current.hash: m.current for m in working}.values())
        )


@pytest.mark.parametrize("service", [True, False], ids=["services", "proxies"])
@pytest.mark.parametrize("seed", range(6))
def test_no_namespace_ever_has_two_owners_and_in_the_end_each_has_one(seed, service):
    run, owned = Simulation(seed, service), {}

    def owners():
        for spec in run.at_work():
            if spec.hash not in owned:
                owned[spec.hash] = owned_by(spec)
        return [name for spec in run.at_work() for name in owned[spec.hash]]

    for step in range(3000):
        if step == 2000:
            run.frozen.clear()
        run.step(faults=step < 2000)
        assert len(names := owners()) == len(set(names)), step
    assert sorted(owners()) == sorted(NAMESPACES)
    assert len(owned) > 4

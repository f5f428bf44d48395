"""The real claim loop, locker, sources and lock collector, over a NATS and a Kubernetes in memory."""

import asyncio
import copy
import selectors
from functools import partial
from types import SimpleNamespace

from sandfleet.bus import BusError, SequenceConflict
from sandfleet.claimer.allocation.active_claims import ActiveClaims
from sandfleet.claimer.allocation.checks import ClaimChecks
from sandfleet.claimer.allocation.claim_run import ClaimRun
from sandfleet.claimer.allocation.lock_collector import LockCollector
from sandfleet.claimer.allocation.locker import Locker
from sandfleet.claimer.allocation.outcomes import Outcomes
from sandfleet.claimer.allocation.runner import ClaimRunner
from sandfleet.claimer.allocation.setup import Setup
from sandfleet.claimer.allocation.sources.new import NewSource
from sandfleet.claimer.allocation.sources.warm import WarmSource
from sandfleet.claimer.model.policy import OwnerPolicy
from sandfleet.claimer.model.record import Entry
from sandfleet.claimer.model.sandbox import read_sandbox
from sandfleet.claimer.model.steps import Source
from sandfleet.claimer.network.pusher import Pusher
from sandfleet.claimer.network.sources import Sources
from sandfleet.claimer.operations.release import Releases
from sandfleet.claimer.scheduling.rate_limit import FairRateLimiter
from sandfleet.claimer.scheduling.stock import Stock
from sandfleet.claimer.scheduling.wait_limits import WaitLimits
from sandfleet.claimer.secrets.headers import SecretHeaders
from sandfleet.claimer.state.demand import DemandMeter
from sandfleet.claimer.state.quota import Quota
from sandfleet.claimer.state.recent_releases import RecentReleases
from sandfleet.claimer.state.record_store import RecordStore
from sandfleet.claimer.state.sandbox_finder import SandboxFinder
from sandfleet.claimer.state.sandbox_index import SandboxIndex
from sandfleet.claimer.state.sandbox_writer import SandboxWriter
from sandfleet.egress.caller import FirewallRefused
from sandfleet.kube import HUB, Conflict, Key, NotFound, Unavailable
from sandfleet.resources.keys.signing import Keyring
from sandfleet.resources.names import SANDBOXES
from sandfleet.resources.sandboxes.pool import Pool
from sandfleet.resources.sandboxes.sandbox import START_FAILED
from sandfleet.resources.sandboxes.templates import Template
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.sandboxes.pod_dialer import PodDialer
from tests.support.objects import NOW, sandbox_object

KEYS = Keyring("k1:" + "x" * 32)
POOL = Pool.read(HUB, sandbox_object("pool", uid="pool"))
TEMPLATE = Template({"spec": {"containers": [{"name": "main", "image": "box"}]}})


class VirtualTimeLoop(asyncio.SelectorEventLoop):
    """Jumps to its next timer instead of waiting for it."""

    def __init__(self):
        self.elapsed, loop = 0.0, self

        class Jumping(selectors.SelectSelector):
            def select(self, timeout=None):
                assert timeout is not None, "every task waits for ever"
                loop.elapsed += timeout
                return []

        super().__init__(Jumping())

    def time(self):
        return self.elapsed


def now():
    return NOW + asyncio.get_running_loop().time()


async def nothing(*_):
    return None


async def returning(value, *_):
    return value


def merged(obj, patch):
    if not isinstance(patch, dict):
        return patch
    result = dict(obj or {}) | {key: merged((obj or {}).get(key), value) for key, value in patch.items()}
    return {key: value for key, value in result.items() if value is not None}


class Servers:
    """Both stores, behind a network that delays requests, loses replies and lets a write land late."""

    def __init__(self, random, *, sandboxes, fault_rate, starting=0):
        self.random, self.fault_rate = random, fault_rate
        self.objects = {f"s{n}": {"kind": "Sandbox", **sandbox_object(f"s{n}")} for n in range(sandboxes)}
        self.records, self.version, self.caches, self.calls = {}, 1, [], []
        self.prefix, self.unstored_releases, self.recent_releases = "records", set(), []
        for number in range(starting):
            self._start(sandbox_object(f"starting{number}", ready=False))

    def _start(self, obj):
        """The sandbox gets ready, fails to start, or hangs."""
        name, self.version = obj["metadata"]["name"], self.version + 1
        identity = {"uid": f"uid-{self.version}", "resourceVersion": str(self.version)}
        self.objects[name] = merged(obj, {"kind": "Sandbox", "metadata": identity})
        self._announce(name)
        fate = self.random.choice(({}, {}, {"ready": False, "reason": START_FAILED}, {"ready": False}))
        change = {"status": sandbox_object(name, **fate)["status"]}
        asyncio.get_running_loop().call_later(
            self.random.uniform(1, 4), lambda: name in self.objects and self.guarded_patch(name, change, None)
        )
        return copy.deepcopy(self.objects[name])

    async def call(self, name, effect, no_answer):
        """The effect happens even if its caller has given up or died by then."""
        self.calls.append(name)
        loop, is_faulty = asyncio.get_running_loop(), self.random.random() < self.fault_rate
        answer = loop.create_future()

        def land():
            try:
                answer.set_result((effect(), None))
            except (Conflict, NotFound, SequenceConflict, FirewallRefused) as error:
                answer.set_result((None, error))

        loop.call_later(self.random.uniform(0, self.random.choice((0.01, 12)) if is_faulty else 0.01), land)
        await asyncio.sleep(self.random.uniform(0.01, 0.02))
        if is_faulty:
            raise no_answer
        result, error = answer.result()
        if error:
            raise error
        return result

    def compare_and_set(self, subject, body, after):
        if self.records.get(subject, (None, 0))[1] != after:
            raise SequenceConflict(subject)
        self.records[subject] = body, after + 1, now()
        return after + 1

    def guarded_patch(self, name, patch, version):
        if name not in self.objects:
            raise NotFound(name)
        if version is not None and self.objects[name]["metadata"]["resourceVersion"] != str(version):
            raise Conflict(name)
        self.version += 1
        patched = merged(
            merged(self.objects[name], patch), {"metadata": {"resourceVersion": str(self.version)}}
        )
        self.objects[name] = patched
        self._announce(name)
        return copy.deepcopy(patched)

    def _announce(self, name):
        for cache in self.caches:
            asyncio.get_running_loop().call_later(self.random.uniform(0, 1), self._tell, cache, name)

    def _tell(self, cache, name):
        if name in self.objects:
            cache.put(read_sandbox(KEYS, HUB, self.objects[name]))
        elif gone := cache.get(Key(HUB, "default", name)):
            cache.delete(gone.key, gone.uid, self.version)

    async def patch(self, _, __, name, patch, *, version):
        return await self.call(
            "patch", partial(self.guarded_patch, name, patch, version), Unavailable("lost")
        )

    async def get(self, _, __, name):
        return await self.call("get", partial(self.objects.get, name), Unavailable("lost"))

    async def create(self, _, obj):
        def effect():
            if (name := obj["metadata"]["name"]) in self.objects:
                raise Conflict(name)
            return self._start(merged(sandbox_object(name, ready=False, ownerReferences=[]), obj))

        return await self.call("create", effect, Unavailable("lost"))

    async def delete(self, _, __, name, *, uid, version, grace_seconds):
        def effect():
            if name in self.objects and self.objects[name]["metadata"]["uid"] != uid:
                raise Conflict(name)
            self.guarded_patch(name, {}, version)
            return self.objects.pop(name)

        return await self.call("delete", effect, Unavailable("lost"))


class MemoryRecords(RecordStore):
    """The real `load`, `save` and `write`, without the upkeep of a stream."""

    def __init__(self, servers):
        async def publish_acked(subject, body, after):
            effect = partial(servers.compare_and_set, subject, body, after)
            sequence = await servers.call("store", effect, BusError("lost"))
            if not subject.startswith(f"{servers.prefix}."):
                raise BusError("its stream has gone")
            return sequence

        super().__init__(SimpleNamespace(publish_acked=publish_acked), SimpleNamespace(owner_share=1), bool)
        self._servers, self._generation, self._prefix = servers, 0, ""
        self.reopen()

    def close(self):
        self._open.clear()

    def reopen(self):
        self._generation, self._prefix = self._generation + 1, self._servers.prefix
        self._open.set()

    async def read(self, model, *tokens):
        subject, generation = await self._subject(*tokens), self._generation
        found = await self._servers.call(
            "load", partial(self._servers.records.get, subject), BusError("lost")
        )
        return (
            Entry(subject, generation, model.model_validate_json(found[0]), *found[1:])
            if found
            else Entry(subject, generation)
        )


class Claimer:
    """One replica, wired as in the service. Pools and replies are reduced to one plain pool."""

    def __init__(self, servers):
        def ignore(*_, **__):
            return None

        async def add_unstored(*release):
            servers.unstored_releases.add(release)

        async def describe_served(record):
            return record.sandbox

        self.cache = cache = Cache(
            None, lambda _: servers, SANDBOXES, partial(read_sandbox, KEYS), stale_seconds=1
        )
        cache.follow(HUB).close()
        index, records, events = (
            SandboxIndex(cache, asyncio.create_task),
            MemoryRecords(servers),
            SimpleNamespace(emit=ignore),
        )
        peers = SimpleNamespace(tell=nothing, tell_all=nothing)
        endings = SimpleNamespace(note=nothing, withdraw=nothing, being_deleted=set())
        writer = SandboxWriter(lambda _: servers, None, cache, peers, endings, now)
        stock, limits = Stock(4, lambda _: "new", now), WaitLimits(100, 1 << 20, 1)
        nats_clock = SimpleNamespace(now=now, as_hub_time=lambda stamp: stamp)
        clusters = SimpleNamespace(asked_for=ignore, has_left=ignore)
        pools = SimpleNamespace(
            usable=lambda *_: [POOL],
            is_current=bool,
            why_avoided=ignore,
            first_writable=lambda *_: POOL,
            cache={POOL.key: POOL},
            find=partial(returning, POOL),
            check_sandboxes_valid=ignore,
            template=partial(returning, TEMPLATE),
            problem=ignore,
        )
        presenter = SimpleNamespace(
            describe=lambda sandbox: sandbox.summary(now()), describe_served=describe_served
        )
        owners, quota = SimpleNamespace(policy=lambda _: OwnerPolicy()), Quota(records, index, now)
        unstored = SimpleNamespace(
            add=add_unstored, covers=lambda *release: release[:3] in servers.unstored_releases
        )

        async def tell_every_claimer(news):
            for each in servers.recent_releases:
                each.remember(news)

        recent = RecentReleases(SimpleNamespace(tell_all=tell_every_claimer), nats_clock)
        servers.recent_releases.append(recent)
        new = NewSource(lambda _: servers, cache, pools, clusters, owners, quota, FairRateLimiter(2))
        secrets = SecretHeaders(None, None, KEYS, None)
        demand, pusher = (
            DemandMeter(None),
            Pusher(index, Sources(secrets, None), None, PodDialer(None, lambda _: True)),
        )
        runner = ClaimRunner(
            index,
            clusters,
            ClaimChecks(
                owners,
                pools,
                SimpleNamespace(check=nothing),
                quota,
                records,
                unstored,
                recent,
                None,
                nats_clock,
                secrets,
                SimpleNamespace(check=nothing),
            ),
            {Source.WARM: WarmSource(pools, {HUB: stock}, clusters, demand), Source.NEW: new},
            Locker(KEYS, cache, writer, quota, secrets),
            Setup(index, writer, None, None, pusher),
            None,
            Outcomes(presenter, nats_clock, demand, pusher),
            nats_clock,
            None,
        )
        self.claims = ActiveClaims(runner, lambda claim: ClaimRun(claim, records, limits, events, now))
        finder = SandboxFinder(index, None, clusters, records, None, now)
        for_reports = (lambda _: asyncio.sleep(0)), (lambda *_: None)
        self.releases = Releases(
            None, None, events, index, finder, writer, None, records, unstored, recent, peers, *for_reports
        )
        self.collector = LockCollector(None, events, index, records, writer, self.claims.is_running, now)
        self.index, self.records, self._servers = index, records, servers
        self.writer, self.pusher = writer, pusher
        cache.on_change(stock.on_change)
        cache.on_change(self.claims.on_sandbox_change)
        self._relist()
        servers.caches.append(cache)

    def reconnect(self):
        """What `RecordStore.keep` does once NATS is back."""
        self._relist()
        self.records.reopen()
        self.claims.wake_all()

    def _relist(self):
        for obj in self._servers.objects.values():
            self.cache.put(read_sandbox(KEYS, HUB, obj))

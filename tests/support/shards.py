"""ShardingConfigs, and our own services as their members."""

import asyncio
import itertools
import json
import math
import secrets

from sandfleet.messages.base import parse_time
from sandfleet.messages.labels import Selector
from sandfleet.resources.names import SHARDING_CONFIGS, SYSTEM_NAMESPACE
from sandfleet.resources.sharding.slices import Slice, bucket_of
from tests.support.waiting import eventually
from tests.support.world import condition


def name_in(bucket):
    return next(
        name for _ in itertools.count() if bucket_of(name := f"test-{secrets.token_hex(4)}") == bucket
    )


class Sharding:
    def __init__(self, world, namespace=SYSTEM_NAMESPACE):
        self._world = world
        self._log_starts = {}
        self.namespace = namespace
        self.name = f"split-{secrets.token_hex(2)}"

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self._world.kube.call("DELETE", SHARDING_CONFIGS.path(self.namespace))

    async def apply(self, name=None, **spec):
        return await self._world.apply(
            SHARDING_CONFIGS, "ShardingConfig", name or self.name, self.namespace, spec=spec
        )

    async def resize(self, size, replicas=1, spec=None, **root):
        await self.apply(
            root={"auto": {"shardingSize": size, "everyShardReplicas": replicas}, **root}, **spec or {}
        )

    async def get(self, name=None):
        return await self._world.kube.get(SHARDING_CONFIGS, self.namespace, name or self.name)

    async def wait_for(self, reason="RolledOut", name=None, *, members=None, blocker=""):
        async def reached():
            config = await self.get(name)
            status = config.get("status", {})
            assert status.get("observedGeneration") == config["metadata"]["generation"], status
            assert condition(config)["reason"] == reason, status
            assert members in (None, len(status.get("members", ()))), status
            assert blocker in "\n".join(status.get("blockers", ())), status
            return config

        return await eventually(reached)

    async def start(self, service, *ordinals, **settings):
        """The stack's own replica is ordinal 0."""

        async def start_one(ordinal):
            name = f"{service}-{ordinal}" if ordinal else service
            await self._world.stop(name)
            log = self._world.stack.log_path(name)
            self._log_starts.setdefault(log, log.stat().st_size if log.exists() else 0)
            await self._world.start(name, sharding_config=self.name, shard_ordinal=ordinal, **settings)

        await asyncio.gather(*map(start_one, ordinals))

    def terms(self):
        """From the replicas' own logs: when each worked, and on which namespaces."""
        terms = []
        for log, start in self._log_starts.items():
            owned = None
            for line in map(json.loads, log.read_bytes()[start:].splitlines()):
                if line["event"] == "loaded a spec":
                    owned = Slice(Selector.parse(line["namespaces"]))
                elif line["event"] == "leading":
                    terms.append([parse_time(line["time"]), math.inf, owned])
                elif line["event"] == "stopped work":
                    terms[-1][1] = parse_time(line["time"])
        return terms

    async def told(self):
        """The type, subject and message of each of the sharder's events here."""
        stored = await self._world.stored("SANDFLEET_EVENTS", "sandfleet.events._.sharder.*")
        events = [(each.subject.rpartition(".")[2], json.loads(each.body)["data"]) for each in stored]
        return [
            (type_, data["object"].partition("/")[2], data["message"])
            for type_, data in events
            if data["namespace"] == self.namespace
        ]

"""Moves the claimers' shards, while one owner presses on its quota in namespaces of different shards."""

import asyncio
import contextlib
import itertools
import time

from sandfleet.client import AsyncClient, SandfleetError
from sandfleet.kube import KubeError
from sandfleet.kube.resource import NAMESPACES
from tests.chaos.callers import RELEASE_SECONDS
from tests.chaos.checker import CLAIM_SECONDS
from tests.chaos.evidence import LimitedClaim
from tests.chaos.rig import SHARDED_CLAIMERS, SHARDING_CONFIG
from tests.support.shards import Sharding, name_in

LIMIT = 4
CALLERS = 8
POOL_SIZE = 4
# In three shards of three, and in two of two.
BUCKETS = (3, 13, 27)
MOVE_SECONDS = (6, 14)
HOLD_SECONDS = (0.5, 3)
SENT_TO_TWO_SHARE = 0.3
# How many shards. With none, the config is disabled and each replica has every namespace.
LAYOUTS = (3, 2, 3, 0)


class ShardMover:
    def __init__(self, world, draw, evidence):
        self._world, self._draw, self._evidence = world, draw, evidence
        self._client = AsyncClient(owner=f"{world.owner}-limited", bus=world.bus)
        self._numbers = itertools.count()
        self._sharding = Sharding(world)
        self._sharding.name = SHARDING_CONFIG

    async def __aenter__(self):
        world = self._world
        await self._sharding.resize(LAYOUTS[0])
        await self._sharding.wait_for(members=len(SHARDED_CLAIMERS))  # Or a run might pass without shards.
        self._namespaces = [await world.new_namespace(name_in(bucket)) for bucket in BUCKETS]
        for namespace in self._namespaces:
            await world.apply_pool(POOL_SIZE, namespace=namespace)
        await world.apply_owner(self._client.owner, namespaces=self._namespaces, maxSandboxes=LIMIT)
        self._evidence.quota = LIMIT
        return self

    async def __aexit__(self, *_):
        await self._client.close()
        for namespace in self._namespaces:
            await self._world.kube.call("DELETE", NAMESPACES.path("", namespace))

    def work(self, is_over):
        return self._keep_moving(is_over), *(self._keep_claiming(is_over) for _ in range(CALLERS))

    async def _keep_moving(self, is_over):
        for size in itertools.islice(itertools.cycle(LAYOUTS), 1, None):
            await asyncio.sleep(self._draw.uniform(*MOVE_SECONDS))
            if is_over():
                return
            with contextlib.suppress(KubeError):
                await self._sharding.resize(size or 1, disable=not size)
                self._evidence.moves += 1

    async def _keep_claiming(self, is_over):
        while not is_over():
            claim = f"q{next(self._numbers)}"
            places = self._draw.sample(self._namespaces, 2 if self._draw.random() < SENT_TO_TWO_SHARE else 1)
            answers = await asyncio.gather(*(self._claim(claim, namespace) for namespace in places))
            await asyncio.sleep(self._draw.uniform(*HOLD_SECONDS))
            for answer in answers:
                answer.released_at = time.monotonic()
            for sandbox in {answer.sandbox for answer in answers if answer.sandbox}:
                await self._release(sandbox)

    async def _claim(self, claim, namespace):
        answer = LimitedClaim(claim)
        try:
            sandbox = await self._client.claim(
                "pool", namespace=namespace, id=claim, timeout_seconds=CLAIM_SECONDS
            )
            answer.sandbox = sandbox.id
        except SandfleetError as error:
            answer.error = str(error)
        answer.answered_at = time.monotonic()
        self._evidence.limited_claims.append(answer)
        return answer

    async def _release(self, sandbox):
        give_up_at = time.monotonic() + RELEASE_SECONDS
        while time.monotonic() < give_up_at:
            try:
                await self._client.release(sandbox)
            except SandfleetError as error:
                if error.retryable:
                    await asyncio.sleep(1)
                    continue
            return

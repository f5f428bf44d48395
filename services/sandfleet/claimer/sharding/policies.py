"""A GlobalTrafficPolicy is programmed only once every shard says so (G14)."""

from dataclasses import dataclass

from sandfleet.claimer.network.policies.model import TrafficPolicy
from sandfleet.claimer.network.policies.reporter import PENDING, Finding, PolicyReporter, worst
from sandfleet.claimer.sharding.shards import Shards
from sandfleet.kube import HUB, Key
from sandfleet.messages.base import Model
from sandfleet.messages.errors import SandfleetError
from sandfleet.messages.replies import Reply

IS_OBEYED = "is-obeyed"


class IsObeyed(Model):
    name: str
    uid: str
    generation: int


class ShardFinding(Reply):
    finding: Finding


@dataclass(frozen=True)
class PolicyFindings:
    shards: Shards
    reporter: PolicyReporter

    async def of_own_shard(self, question: IsObeyed) -> ShardFinding:
        policy = self.reporter.policies.of_fleet.get(Key(HUB, "", question.name))
        if not policy or policy.uid != question.uid or policy.generation < question.generation:
            return ShardFinding(finding=Finding(PENDING, "it has yet to reach one of the claimers' shards"))
        return ShardFinding(finding=await self.reporter.look(policy))

    async def of_all_shards(self, policy: TrafficPolicy) -> Finding:
        own = await self.reporter.look(policy)
        if policy.key.namespace:
            return own
        body = IsObeyed(name=policy.key.name, uid=policy.uid, generation=policy.generation).encode()
        try:
            others = await self.shards.ask_all(IS_OBEYED, lambda _: body, ShardFinding, but_own=True)
        except SandfleetError as error:
            return Finding(PENDING, error.message)
        return worst([own, *(each.finding for each in others)])

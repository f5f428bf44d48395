"""A PoolAutoscaler's status. Pure."""

import math
from collections.abc import Collection
from typing import NamedTuple

from sandfleet.kube import Json
from sandfleet.messages.base import format_time
from sandfleet.pool_autoscaler.autoscalers import Autoscaler
from sandfleet.pool_autoscaler.model.cron import Firing
from sandfleet.pool_autoscaler.model.decision import Decision, Reason
from sandfleet.pool_autoscaler.model.sizing import Sizing, Stock
from sandfleet.resources import conditions


class Verdict(NamedTuple):
    holds: bool
    reason: str
    message: str = ""


class Verdicts(NamedTuple):
    """The conditions, by the names of their types."""

    ScalingActive: Verdict = Verdict(True, "Active")
    AbleToScale: Verdict = Verdict(True, "ReadyToScale")
    ScalingLimited: Verdict = Verdict(False, "DesiredWithinRange")


SUSPENDED = Verdicts(Verdict(False, "Suspended", "spec.suspend is true"))


def without_pool(name: str) -> Verdicts:
    verdict = Verdict(False, "FailedGetTarget", f"there is no SandboxSet {name}")
    return Verdicts(verdict, verdict)


def yielding_to(acting: Autoscaler) -> Verdicts:
    message = f"the older PoolAutoscaler {acting.key.name} scales the same pool"
    return Verdicts(Verdict(False, "ConflictingAutoscaler", message))


def after(decision: Decision, cron_problems: list[str], blocked: str) -> Verdicts:
    verdicts = Verdicts()
    if cron_problems:
        verdicts = Verdicts(Verdict(False, "InvalidCronPolicy", "; ".join(cron_problems)))
    if blocked:
        return verdicts._replace(ScalingLimited=Verdict(True, "ScaleBlocked", blocked))
    if decision.reason in (Reason.TOO_FEW, Reason.TOO_MANY, Reason.BUDGET):
        return verdicts._replace(ScalingLimited=Verdict(True, decision.reason.value, decision.why))
    return verdicts


def status_of(autoscaler: Autoscaler, verdicts: Verdicts, now: float) -> Json:
    return {
        "observedGeneration": autoscaler.generation,
        "suspended": autoscaler.spec.suspend,
        "conditions": [
            conditions.condition(autoscaler.status, type_, holds, reason, message, now)
            for type_, (holds, reason, message) in verdicts._asdict().items()
        ],
    }


def counts(stocks: Collection[Stock]) -> Json:
    return {
        "desiredReplicas": sum(stock.size for stock in stocks),
        "currentReplicas": sum(stock.replicas for stock in stocks),
        "currentCapacity": {"available": sum(stock.available for stock in stocks)},
    }


def remembered(autoscaler: Autoscaler, sizing: Sizing, fired: list[Firing]) -> Json:
    """What the next leader must know."""
    applied = autoscaler.applied_cron_policies | {firing.policy.name: firing.at for firing in fired}
    fields: Json = {
        "appliedCronPolicies": [
            {"name": policy.name, "lastScheduleTime": format_time(applied[policy.name])}
            for policy in autoscaler.spec.cron_policies or ()
            if policy.name in applied
        ]
    }
    if math.isfinite(sizing.stepped_at):
        fields["lastScaleTime"] = format_time(sizing.stepped_at)
    if sizing.ready_seconds is not None:
        fields["readySeconds"] = round(sizing.ready_seconds, 1)
    return fields

"""What the canary has found in a namespace, and what follows for its sandboxes. Pure."""

from typing import NamedTuple

from pydantic import ValidationError

from sandfleet.kube import Json
from sandfleet.messages.base import Model
from sandfleet.messages.labels import Selector
from sandfleet.pod_keeper import network
from sandfleet.resources import names
from sandfleet.resources.sandboxes.network_holds import (
    NETWORK_CHECK_PENDING,
    NETWORK_UNCONFINED,
    NETWORK_UNVERIFIED,
)
from sandfleet.resources.sandboxes.templates import digest

ANNOTATION = "sandfleet.io/canary"
PROOF_SECONDS = 24 * 3600
# A failure that nobody has confirmed since must not refuse the first claim after a repair.
FAILURE_SECONDS = 900
RETEST_SECONDS = 120
MAX_RETRY_SECONDS = 60
# A new namespace refuses Pods for a moment, which must fail no claim.
TOLERATED_TRIES = 3
MAX_CAUSE_CHARS = 400


class Verdict(Model):
    """The outcome of the last conclusive run. It is kept on the policy, so that any leader finds it."""

    enforced: bool
    at: float
    policy: str
    """The policy's UID, so that a copy of the policy carries no proof."""
    rules: str
    """A digest of the rules that were tested."""

    @classmethod
    def of(cls, policy: Json, enforced: bool, now: float) -> "Verdict":
        return cls(enforced=enforced, at=now, policy=policy["metadata"]["uid"], rules=_rules_of(policy))

    @classmethod
    def read(cls, policy: Json) -> "Verdict | None":
        try:
            verdict = cls.model_validate_json(policy["metadata"]["annotations"][ANNOTATION])
        except (KeyError, ValidationError):
            return None
        return verdict if verdict.policy == policy["metadata"]["uid"] else None

    def counts(self, now: float) -> bool:
        return abs(now - self.at) < (PROOF_SECONDS if self.enforced else FAILURE_SECONDS)

    def due_at(self, policy: Json, interval_seconds: float) -> float:
        """When the next run should begin."""
        if self.rules != _rules_of(policy):
            return 0
        return self.at + (interval_seconds if self.enforced else min(interval_seconds, RETEST_SECONDS))


def _rules_of(policy: Json) -> str:
    """Without the ingress rules, which in a member change with every Pod of the gateway."""
    return digest({field: value for field, value in policy["spec"].items() if field != "ingress"})


def flaw_of(policy: Json | None) -> str | None:
    """Why no run could prove it. The canary's own policy would isolate the probe in its place."""
    if policy is None:
        return f"has no NetworkPolicy {network.NAME}. Create one, or turn on --network-policy"
    terms = Selector.of(policy["spec"].get("podSelector", {})).terms
    if any((term.key, term.values, term.negated) != (names.SANDBOX_ID_LABEL, None, False) for term in terms):
        return (
            f"has a NetworkPolicy {network.NAME} that may not select every sandbox. "
            f"Let it select all Pods, or all that have the label {names.SANDBOX_ID_LABEL}"
        )
    if "Egress" not in policy["spec"].get("policyTypes", ()):
        return f"has a NetworkPolicy {network.NAME} that limits no egress. Add Egress to its policyTypes"
    return None


class Hold(NamedTuple):
    """Why a namespace's sandboxes are not ready."""

    reason: str
    message: str = ""


def hold_on_host_network(cluster: str) -> Hold:
    return Hold(
        NETWORK_UNCONFINED,
        "no NetworkPolicy confines a Pod with hostNetwork. Take that out of the template, "
        f"or {_accept(cluster)}",
    )


def _accept(cluster: str) -> str:
    return f"accept the risk by adding {cluster} to the pod keeper's --open-clusters"


class Findings(NamedTuple):
    """All that is known of one namespace."""

    flaw: str | None = None
    verdict: Verdict | None = None
    obstacle: str = ""
    """What keeps the present run from a verdict, or kept the last one."""
    inconclusive_runs: int = 0
    """In a row."""

    @property
    def is_obstructed(self) -> bool:
        return self.inconclusive_runs >= TOLERATED_TRIES

    @property
    def retry_seconds(self) -> float:
        return float(min(2 ** min(self.inconclusive_runs - 1, 10), MAX_RETRY_SECONDS))

    def hold(self, cluster: str, namespace: str, now: float) -> Hold | None:
        """None only while there is a recent proof."""
        where, cause = f"namespace {namespace} of cluster {cluster}", self.obstacle[:MAX_CAUSE_CHARS]
        otherwise = f"Or give the pool spec.firewall, or {_accept(cluster)}"
        if self.flaw:
            return Hold(NETWORK_UNCONFINED, f"{where} {self.flaw}. {otherwise}")
        if self.verdict and self.verdict.counts(now):
            if self.verdict.enforced:
                return None
            return Hold(
                NETWORK_UNCONFINED,
                f"in {where}, the canary reached a Pod that the NetworkPolicy {network.NAME} should keep "
                "sandboxes from. Use a network plugin that enforces NetworkPolicy, and see that neither "
                f"another policy nor --allowed-ranges opens the Pods' addresses. {otherwise}",
            )
        if self.is_obstructed:
            return Hold(
                NETWORK_UNVERIFIED,
                f"the canary cannot test the NetworkPolicy in {where}: {cause}. "
                f"Remove that cause. {otherwise}",
            )
        return Hold(NETWORK_CHECK_PENDING, cause and f"the canary has yet to test the NetworkPolicy: {cause}")

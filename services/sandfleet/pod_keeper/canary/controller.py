"""Runs the canary in each namespace whose sandboxes rely on its NetworkPolicy, and holds them back."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from sandfleet.kube import Json, Key, Kube, KubeError, NotFound, clock
from sandfleet.kube.resource import FINAL_PHASES, NETWORK_POLICIES
from sandfleet.pod_keeper import network
from sandfleet.pod_keeper.canary.reports import Report, Reporter
from sandfleet.pod_keeper.canary.run import Inconclusive, OutOfQuota, Run
from sandfleet.pod_keeper.canary.verdicts import (
    ANNOTATION,
    Findings,
    Hold,
    Verdict,
    flaw_of,
    hold_on_host_network,
)
from sandfleet.pod_keeper.settings import PodKeeperSettings
from sandfleet.pod_keeper.status import KeptSandbox, Observation
from sandfleet.resources.sandboxes.templates import InvalidSpec, fetch_template
from sandfleet.runtime.caching.cache import Cache
from sandfleet.runtime.signals import Signal

READ_SECONDS = 30
# A claim that fails takes its sandbox along, and the next claim should find the outcome.
LINGER_SECONDS = 600


@dataclass
class _Namespace:
    findings: Findings = field(default_factory=Findings)
    report: Report | None = None
    """None until its policy has been read."""
    first_read: asyncio.Lock = field(default_factory=asyncio.Lock)
    wanted_at: float = field(default_factory=clock.now)
    retry_at: float = 0
    is_saved: bool = True
    """Whether the policy has the latest verdict."""
    template: Json = field(default_factory=dict)
    """Of the sandbox that the canary's Pods last took after."""


class Canary:
    """Its keys are those of the namespaces' policies."""

    def __init__(
        self,
        kube: Callable[[str], Kube],
        sandboxes: Cache[KeptSandbox],
        policies: network.NetworkPolicies,
        settings: PodKeeperSettings,
        reporter: Reporter,
    ) -> None:
        self._kube = kube
        self._sandboxes = sandboxes
        self._policies = policies
        self._settings = settings
        self._reporter = reporter
        self._open_clusters = frozenset(settings.accepted_clusters)
        self._reliant = sandboxes.index(self._key_if_reliant)
        self._namespaces: dict[Key, _Namespace] = {}
        self._term_began_at = 0.0
        self.due: Signal[[Key]] = Signal()
        self.sandbox_due: Signal[[Key]] = Signal()

    def keys(self) -> set[Key]:
        return {*self._namespaces, *filter(None, map(self._key_if_reliant, self._sandboxes.values()))}

    @contextlib.contextmanager
    def term(self) -> Iterator[None]:
        """Outside it, another leader may be running the canary."""
        self._term_began_at = clock.now()
        try:
            yield
        finally:
            self.keep_only(lambda _: False)

    def keep_only(self, is_ours: Callable[[Key], bool]) -> None:
        for key in [each for each in self._namespaces if not is_ours(each)]:
            self._forget(key)

    async def hold(self, sandbox: KeptSandbox, *, on_host_network: bool) -> Hold | None:
        """Raises `KubeError`. Only the first call for a namespace reads anything."""
        if (key := self._key_if_reliant(sandbox)) is None:
            return None
        if on_host_network:
            return hold_on_host_network(key.cluster)
        namespace = self._namespaces.setdefault(key, _Namespace())
        if namespace.report is None:
            async with namespace.first_read:
                if namespace.report is None:
                    await self._read(key, namespace)
                    self.due.emit(key)
        namespace.wanted_at = clock.now()
        assert namespace.report
        return namespace.report.hold

    async def added_to(self, seen: Observation, sandbox: KeptSandbox) -> Observation:
        """One that is in use keeps running: it was handed out, or its author made it outside any pool."""
        is_in_use = not sandbox.pool or (sandbox.locked and sandbox.ready_by is None)
        if (
            seen.pod
            and seen.phase not in FINAL_PHASES
            and not is_in_use
            and (hold := await self.hold(sandbox, on_host_network=seen.pod.on_host_network))
        ):
            return replace(seen, reason=hold.reason, message=hold.message)
        if (key := self._key_if_reliant(sandbox)) and key not in self._namespaces:
            self.due.emit(key)  # Administrators hear of an open network also where every sandbox is in use.
        return seen

    async def reconcile(self, key: Key) -> float | None:
        if self._reliant.count(key):
            self._namespaces.setdefault(key, _Namespace()).wanted_at = clock.now()
        namespace = self._namespaces.get(key)
        if namespace is None or clock.now() > namespace.wanted_at + LINGER_SECONDS:
            self._forget(key)
            return None
        policy = await self._read(key, namespace)
        if policy is None and not self._reliant.count(key):
            self._forget(key)
            return None
        next_read = clock.now() + min(READ_SECONDS, self._settings.canary_seconds)
        if policy is None or namespace.findings.flaw:
            return next_read
        if self._due_at(namespace, policy) <= clock.now():
            await self._run(key, namespace, policy)
        if not namespace.is_saved and (verdict := namespace.findings.verdict):
            patch = {"metadata": {"annotations": {ANNOTATION: verdict.model_dump_json()}}}
            with contextlib.suppress(NotFound):
                await self._kube(key.cluster).patch(NETWORK_POLICIES, key.namespace, key.name, patch)
            namespace.is_saved = True
        return min(next_read, self._due_at(namespace, policy))

    def _key_if_reliant(self, sandbox: KeptSandbox) -> Key | None:
        is_over = sandbox.deleting or sandbox.phase in FINAL_PHASES
        if sandbox.firewall or is_over or sandbox.key.cluster in self._open_clusters:
            return None
        return sandbox.key._replace(name=network.NAME)

    def _forget(self, key: Key) -> None:
        self._namespaces.pop(key, None)
        self._reporter.forget(key)

    def _due_at(self, namespace: _Namespace, policy: Json) -> float:
        verdict = namespace.findings.verdict
        # A restart may have brought the setting that mends a failure.
        if not (
            verdict and verdict.counts(clock.now()) and (verdict.enforced or verdict.at > self._term_began_at)
        ):
            return namespace.retry_at
        return max(verdict.due_at(policy, self._settings.canary_seconds), namespace.retry_at)

    async def _read(self, key: Key, namespace: _Namespace) -> Json | None:
        kube, refusal = self._kube(key.cluster), None
        policy = await kube.get(NETWORK_POLICIES, key.namespace, key.name)
        if policy is None and self._settings.network_policy and self._reliant.count(key):
            try:
                await self._policies.ensure(kube, key.cluster, key.namespace, afresh=True)
            except KubeError as error:
                refusal = f"it needs its NetworkPolicy first: {error}"
            policy = await kube.get(NETWORK_POLICIES, key.namespace, key.name)
        if policy is None and refusal:
            self._note_inconclusive(
                key, namespace, Findings(inconclusive_runs=namespace.findings.inconclusive_runs), refusal
            )
            return None
        verdict = namespace.findings.verdict
        if namespace.is_saved or not (verdict and policy and verdict.policy == policy["metadata"]["uid"]):
            verdict = Verdict.read(policy) if policy else None
        self._note(key, namespace, namespace.findings._replace(flaw=flaw_of(policy), verdict=verdict))
        return policy

    async def _run(self, key: Key, namespace: _Namespace, policy: Json) -> None:
        def on_wait(cause: str) -> None:
            self._note(key, namespace, namespace.findings._replace(obstacle=cause))

        await self._choose_template(key, namespace)
        run = Run(self._kube(key.cluster), policy, self._settings.agent_image, namespace.template, on_wait)
        try:
            enforced = await run.is_enforced()
        except Inconclusive as error:
            if isinstance(error, OutOfQuota) and namespace.report and namespace.report.hold:
                await self._make_room(key)
            self._note_inconclusive(key, namespace, namespace.findings, str(error))
            return
        self._reporter.count_run("enforced" if enforced else "open")
        namespace.is_saved = False
        self._note(key, namespace, Findings(verdict=Verdict.of(policy, enforced, clock.now())))

    async def _choose_template(self, key: Key, namespace: _Namespace) -> None:
        """Pools take turns, so that one with a missing RuntimeClass, say, does not hold up the others."""
        samples = sorted({each.pool: each.key for each in self._reliant[key]}.items())
        if samples:
            _, sample = samples[namespace.findings.inconclusive_runs % len(samples)]
            if whole := await self._sandboxes.get_live_json(sample):
                with contextlib.suppress(InvalidSpec):
                    template = await fetch_template(self._kube(key.cluster), key.namespace, whole["spec"])
                    namespace.template = template.pod

    async def _make_room(self, key: Key) -> None:
        """Stock that is held back could fill the quota for good. What replaces it gets no Pod yet."""
        stock = (
            each for each in self._reliant[key] if each.warm_pool_id and each.pod_uid and not each.locked
        )
        if sandbox := next(stock, None):
            await self._sandboxes.remove(sandbox)

    def _note_inconclusive(self, key: Key, namespace: _Namespace, before: Findings, cause: str) -> None:
        findings = before._replace(obstacle=cause, inconclusive_runs=before.inconclusive_runs + 1)
        namespace.retry_at = clock.now() + findings.retry_seconds
        self._reporter.count_run("inconclusive")
        self._note(key, namespace, findings)

    def _note(self, key: Key, namespace: _Namespace, findings: Findings) -> None:
        before, report = namespace.report, Report.of(key, findings, clock.now())
        namespace.findings, namespace.report = findings, report
        if self._namespaces.get(key) is namespace and report != before:
            self._reporter.note(key, report)
            if before and before.hold != report.hold:
                for sandbox in self._reliant[key]:
                    self.sandbox_due.emit(sandbox.key)

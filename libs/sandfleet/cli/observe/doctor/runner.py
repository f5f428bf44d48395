"""Runs the checks in turn, so that none can hang, break or hide another."""

import asyncio
import contextlib
from collections.abc import Awaitable
from typing import TypeVar

from sandfleet.bus import Bus, BusError
from sandfleet.bus.server import account_info, greeting, stream_details
from sandfleet.cli.observe.doctor import (
    access,
    autoscalers,
    connectors,
    crds,
    firewall,
    hub,
    limits,
    network,
    permissions,
    services,
    signing_keys,
    user_namespaces,
    writes,
)
from sandfleet.cli.observe.doctor.findings import Finding, Verdict, failed, ok, unchecked
from sandfleet.client.connection import connect
from sandfleet.client.observe import service_statuses
from sandfleet.kube import Kube, KubeError
from sandfleet.messages import subjects
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.internal import ServiceStatus
from sandfleet.resources import registration

CHECK_SECONDS = 40
NEED_KUBERNETES = (
    "kubernetes version",
    "crds",
    "namespace",
    "kubernetes writes",
    "members",
    "owners",
    autoscalers.CHECK,
    "permissions",
)
NEED_JETSTREAM = (
    "nats storage",
    "nats replicas",
    "nats writes",
    "claim records",
    user_namespaces.CHECK,
    firewall.CHECK,
)
NEED_NATS = (
    "nats version",
    "nats max_payload",
    "nats tls",
    "services",
    "signing keys",
    network.CHECK,
    "jetstream",
    *NEED_JETSTREAM,
)

T = TypeVar("T")


class CheckRunner:
    """One run of `sandfleet doctor`, which collects the findings of all checks."""

    def __init__(self, system_namespace: str) -> None:
        self._namespace = system_namespace
        self._findings: list[Finding] = []
        self._cleanup = contextlib.AsyncExitStack()
        self._accounts: set[str] | None = None
        """The services that have a ServiceAccount, if that could be seen."""
        self._replicas: list[ServiceStatus] = []

    async def run(self, kubeconfig: str | None, context: str | None, nats_url: str | None) -> list[Finding]:
        async with self._cleanup:
            kube = await self._attempt("kubernetes", self._reach_kubernetes(kubeconfig, context))
            if kube:
                await self._check("kubernetes version", hub.check_version(kube))
                await self._check("crds", crds.check(kube))
                await self._check("namespace", self._check_namespace(kube))
                await self._check("kubernetes writes", writes.check_kubernetes(kube, self._namespace))
                await self._check("members", hub.check_members(kube))
                await self._check("owners", access.check_owners(kube, self._namespace))
                await self._check("sealing keys", access.check_sealing_keys(kube, self._namespace))
                await self._check(autoscalers.CHECK, autoscalers.check(kube))
            else:
                self._skip(NEED_KUBERNETES, "Kubernetes")
            if bus := await self._attempt("nats", self._reach_nats(nats_url)):
                await self._check("nats version", limits.check_server(bus))
                self._findings.append(access.judge_tls(greeting(bus)))
                await self._check("services", self._check_services(bus))
                self._findings.append(signing_keys.judge(self._replicas))
                self._findings += network.judge(self._replicas)
                await self._check("jetstream", self._check_jetstream(bus))
            else:
                self._skip(NEED_NATS, "NATS")
            if kube:  # Last, since NATS too tells which services are deployed.
                await self._check(connectors.CHECK, connectors.check(kube, self._namespace, self._deployed))
                await self._check(
                    "permissions", permissions.check(kube, self._namespace, self._deployed, self._accounts)
                )
        return self._findings

    @property
    def _deployed(self) -> set[str]:
        return (self._accounts or set()) | {replica.service for replica in self._replicas}

    async def _check(self, check: str, work: Awaitable[list[Finding]]) -> None:
        findings = await self._attempt(check, work)
        self._findings += findings or ()

    async def _attempt(self, check: str, work: Awaitable[T]) -> T | None:
        try:
            async with asyncio.timeout(CHECK_SECONDS):
                return await work
        except Exception as error:  # Whatever a server sends, the other checks must still run.
            self._findings.append(_unfinished(check, error))
            return None

    def _skip(self, checks: tuple[str, ...], needed: str) -> None:
        self._findings += [unchecked(check, f"needs {needed}") for check in checks]

    async def _reach_kubernetes(self, kubeconfig: str | None, context: str | None) -> Kube | None:
        try:
            kube = await self._cleanup.enter_async_context(await registration.connect(kubeconfig, context))
            await kube.call("GET", "/api")  # Unlike /version, it is not open to everyone.
        except registration.RegistrationError as error:
            cause, advice = str(error), "Name the hub with --kubeconfig and --context."
        except KubeError as error:
            cause, advice = str(error), "Check that this is the hub, that it runs, and that you can reach it."
            if error.status in (401, 403):
                advice = "The API server does not accept the kubeconfig's credentials. Log in again."
        else:
            self._findings.append(ok("kubernetes", f"reached {kube.server}"))
            return kube
        self._findings.append(failed("kubernetes", cause, advice))
        return None

    async def _reach_nats(self, nats_url: str | None) -> Bus | None:
        try:
            bus = await connect(nats_url)
        except SandfleetError as error:
            advice = (
                "Give the administrator's credentials for NATS."
                if error.code == Code.FORBIDDEN
                else "Check that NATS runs, and give --nats-url. From outside its cluster, forward a port."
            )
            self._findings.append(failed("nats", error.message, advice))
            return None
        self._cleanup.push_async_callback(bus.close)
        self._findings.append(ok("nats", f"reached {bus.address}"))
        return bus

    async def _check_namespace(self, kube: Kube) -> list[Finding]:
        finding, self._accounts = await hub.check_namespace(kube, self._namespace)
        return [finding]

    async def _check_services(self, bus: Bus) -> list[Finding]:
        try:
            self._replicas = await service_statuses(
                bus, lambda found: services.is_any_missing(found, self._accounts)
            )
        except BusError:
            if not _was_denied(bus):
                raise
        if not self._replicas and _was_denied(bus):
            return [_denied_by_nats("services", subjects.STATUS)]
        return services.check(self._replicas, self._accounts, self._namespace)

    async def _check_jetstream(self, bus: Bus) -> list[Finding]:
        try:
            account, streams = await account_info(bus), await stream_details(bus)
        except BusError as error:
            denied = _denied_by_nats("jetstream", "$JS.API.INFO or $JS.API.STREAM.*")
            self._findings.append(denied if _was_denied(bus) else limits.without_jetstream(error))
            self._skip(NEED_JETSTREAM, "JetStream")
            return []
        self._findings.append(allows_streams := limits.judge_account(account))

        async def storage() -> list[Finding]:
            return [limits.judge_storage(account, streams, self._replicas, self._deployed)]

        async def copies() -> list[Finding]:
            return [limits.judge_replicas(greeting(bus), streams, self._replicas)]

        await self._check("nats storage", storage())
        await self._check("nats replicas", copies())
        if allows_streams.verdict is Verdict.OK:
            await self._check("nats writes", writes.check_nats(bus, self._replicas))
        else:
            self._skip(("nats writes",), "a stream of its own")
        await self._check(user_namespaces.CHECK, user_namespaces.check(bus))
        await self._check(firewall.CHECK, firewall.check(bus))
        return [writes.judge_records(streams)]


def _unfinished(check: str, error: Exception) -> Finding:
    if isinstance(error, KubeError) and error.status == 403:
        advice = "Run it as someone who has that right in Kubernetes, such as the cluster's administrator."
        return unchecked(check, f"you lack the right to check: {error}", advice)
    if isinstance(error, TimeoutError):
        cause = f"no answer within {CHECK_SECONDS} s"
    else:
        cause = str(error) if isinstance(error, KubeError | BusError) else repr(error)
    return failed(check, f"the check did not finish: {cause}", "Run it again, and read that server's log.")


def _was_denied(bus: Bus) -> bool:
    """NATS drops a forbidden message, and says so apart from any reply."""
    return "permissions violation" in str(bus.last_error).lower()


def _denied_by_nats(check: str, subject: str) -> Finding:
    found = f"you lack the right to check: this NATS user may not ask on {subject}"
    return unchecked(check, found, "Run it with the administrator's credentials for NATS.")

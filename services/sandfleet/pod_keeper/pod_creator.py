"""Creates a Sandbox's Pod, once all that must confine it is in place."""

from collections.abc import Callable
from dataclasses import dataclass

from sandfleet.kube import Denied, Forbidden, Json, Kube, Rejected, WebhookFailed
from sandfleet.kube.resource import PODS
from sandfleet.pod_keeper import user_namespaces
from sandfleet.pod_keeper.canary.controller import Canary
from sandfleet.pod_keeper.deadlines import Emit
from sandfleet.pod_keeper.errors import Blocked, VolumeLost
from sandfleet.pod_keeper.firewall.refusals import refused_by_admission
from sandfleet.pod_keeper.firewall.sidecar import Sidecar
from sandfleet.pod_keeper.first_pods import FirstPods
from sandfleet.pod_keeper.network import NetworkPolicies
from sandfleet.pod_keeper.pauses import (
    is_out_of_quota,
)
from sandfleet.pod_keeper.pods import Pod, pod_for
from sandfleet.pod_keeper.status import (
    KeptSandbox,
    Observation,
    observe,
)
from sandfleet.pod_keeper.volumes import ensure_claims
from sandfleet.resources.keys.agent_keys import AgentKeys
from sandfleet.resources.sandboxes.confinement import dropped_fields, gated_fields
from sandfleet.resources.sandboxes.firewall import FIREWALL_UNAVAILABLE
from sandfleet.resources.sandboxes.pauses import back_to_paused
from sandfleet.resources.sandboxes.sandbox import (
    ON_RESUME,
    POD_CREATE_FAILED,
    POD_REFUSED,
    VOLUME_LOST,
)
from sandfleet.resources.sandboxes.templates import InvalidSpec, MissingTemplate, fetch_template
from sandfleet.runtime.caching.cache import Cache


@dataclass(frozen=True)
class PodCreator:
    kube: Callable[[str], Kube]
    sandboxes: Cache[KeptSandbox]
    pods: Cache[Pod]
    network_policies: NetworkPolicies
    canary: Canary
    agent_keys: AgentKeys
    sidecar: Sidecar
    first_pods: FirstPods
    emit: Emit

    async def create(self, sandbox: KeptSandbox) -> Observation | None:
        cluster, namespace, _ = sandbox.key
        kube = self.kube(cluster)
        if (spec := self.first_pods.take_spec(sandbox) or await self._current_spec(sandbox)) is None:
            return None
        try:
            await self.network_policies.ensure(kube, cluster, namespace)
        except (Forbidden, Denied, Rejected, WebhookFailed) as error:
            raise Blocked(POD_CREATE_FAILED, f"it needs its NetworkPolicy first: {error}") from error
        try:
            template = await fetch_template(kube, namespace, spec)
            if template.firewall is not None and sandbox.firewall is None:
                # From its SandboxTemplate. A claimer reads only the Sandbox.
                await self.sandboxes.write(sandbox, {"spec": {"firewall": template.firewall}})
                return None
            if sandbox.phase != "Resuming":  # It has run as it is, and its volumes must stay within reach.
                template.check_honoured(in_use=bool(sandbox.pool))
            may_create = not sandbox.may_have_data or sandbox.accepts_loss_on == ON_RESUME
            created = await ensure_claims(kube, sandbox, template, may_create=may_create)
            if created and sandbox.may_have_data:
                self.emit(sandbox, "volume_created", f"resumes with a new, empty {', '.join(created)}", None)
            is_signed_for = template.agent is not None or template.firewall is not None
            keys = (await self.agent_keys.signer()).public_keys if is_signed_for else ""
            wanted = pod_for(sandbox, template, keys, *self.sidecar)
            if sandbox.phase != "Resuming":
                await _check_confinement(kube, wanted)
            on_host_network = bool(wanted["spec"].get("hostNetwork"))
            if not sandbox.may_have_data and (
                hold := await self.canary.hold(sandbox, on_host_network=on_host_network)
            ):
                return Observation(sandbox.starting_phase, *hold)
            pod = await kube.create(PODS, wanted, strict=True)
        except MissingTemplate as error:
            raise Blocked("TemplateNotFound", str(error)) from error
        except VolumeLost as error:
            return await self._fail_resume(sandbox, VOLUME_LOST, str(error))
        except (InvalidSpec, Rejected) as error:
            if sandbox.phase == "Resuming":
                return await self._fail_resume(sandbox, POD_REFUSED, str(error))
            return Observation("Failed", "InvalidTemplate", str(error))
        except (Forbidden, Denied, WebhookFailed) as error:
            is_refused = isinstance(error, Forbidden) and not is_out_of_quota(error)
            named = refused_by_admission(sandbox, str(error)) if is_refused else None
            if sandbox.phase == "Resuming" and is_refused:
                return await self._fail_resume(sandbox, POD_REFUSED, named or str(error))
            raise Blocked(
                FIREWALL_UNAVAILABLE if named else POD_CREATE_FAILED, named or str(error)
            ) from error
        return observe(sandbox, self.pods.apply_response(cluster, pod))

    async def _current_spec(self, sandbox: KeptSandbox) -> Json | None:
        """None if the cache is behind, and so may not know that a Pod has run."""
        whole = await self.sandboxes.get_live_json(sandbox.key)
        return (
            whole["spec"] if whole and int(whole["metadata"]["resourceVersion"]) == sandbox.version else None
        )

    async def _fail_resume(self, sandbox: KeptSandbox, reason: str, why: str) -> Observation | None:
        if not sandbox.handed_out:  # Its spec is its author's, so it waits for the cause to go.
            raise Blocked(reason, why)
        if await self.sandboxes.write(sandbox, back_to_paused(reason, why)):
            self.emit(sandbox, "resume_failed", f"stays paused: {why}", reason)
        return None


async def _check_confinement(kube: Kube, pod: Json) -> None:
    """Asks the API server what it would store, since it drops a field whose feature gate is off."""
    if not gated_fields(pod["spec"]):
        return
    try:
        trial = await kube.call("POST", PODS.path(pod["metadata"]["namespace"]), pod, query={"dryRun": "All"})
    except Forbidden as error:
        raise Forbidden(
            user_namespaces.refused_by_admission(pod["spec"], str(error)), error.status
        ) from error
    if dropped := dropped_fields(pod["spec"], trial["spec"]):
        raise Blocked(POD_CREATE_FAILED, user_namespaces.dropped(dropped))

import base64
import math
import time

from sandfleet.kube import HUB, Json, Key
from sandfleet.kube.resource import PODS, SECRETS, SERVICE_ACCOUNTS
from sandfleet.messages.base import format_time, parse_time
from sandfleet.reflector.fields import annotations_of
from sandfleet.reflector.job import Job
from sandfleet.reflector.kinds.base import Kind
from sandfleet.reflector.kinds.pod import api_access
from sandfleet.reflector.kinds.pod.pod_status import is_finished
from sandfleet.reflector.model.items import Collection
from sandfleet.resources.fleet.offloading import MAX_LABEL_CHARS, digest, node_name, with_suffix

_PREFIX = "virtualkubelet.liqo.io"
EXPIRATION = f"{_PREFIX}/service-account-expiration"
ISSUED = "sandfleet.io/issued-at"
# Shows that the data has been changed. A token cannot be guessed from it.
DIGEST = "sandfleet.io/digest"
DEFAULT_TOKEN_SECONDS = 3600
MAX_JITTER_SECONDS = 30


class Tokens(Kind):
    """Gives each pod in a member a Secret with tokens of its ServiceAccount in the hub, bound to that pod."""

    name = "serviceaccount"
    resource = PODS
    source_kind = "Pod"
    copy_kind = "Secret"
    copies = Collection(SECRETS, in_hub=False)
    has_policy = False
    is_for_one_member = True
    failure_reason = "FailedSATokensReflection"
    memory: dict[Key, tuple[str, int, float]]
    """When the Secret was last found right: the pod's UID, the Secret's version, and when to renew it."""

    def copy_name(self, key: Key, hub_id: str) -> str:
        return api_access.token_secret_name(key.name)

    def translate(self, source: Json, copy: Json | None, job: Job) -> Json:
        labels = {
            "service-account-for-pod-name": job.name,
            "service-account-name": source["spec"]["serviceAccountName"],
            "nodename": node_name(job.member),
        }
        return {
            "type": "Opaque",
            "metadata/labels": {
                f"{_PREFIX}/{key}": with_suffix(value, "", MAX_LABEL_CHARS) for key, value in labels.items()
            },
        }

    async def reflect(self, job: Job) -> float | None:
        pod = await self.source_or_clean_up(job)
        if not pod:
            return None
        if not self._needs_tokens(pod, job):
            if job.copied_uid not in (None, pod["metadata"]["uid"]):
                await job.read_copy(pod)  # Which deletes that of an earlier pod.
            return None
        if (known := job.copy) and job.key in self.memory:
            uid, version, renew_at = self.memory[job.key]
            if (uid, version) == (pod["metadata"]["uid"], known.version) and time.time() < renew_at:
                return renew_at
        copy = await job.read_copy(pod)
        fields = self.translate(pod, copy, job)
        if copy and time.time() < _renewal_time(copy, job):
            kept = (f"{_PREFIX}/service-account-for-pod-uid", ISSUED, EXPIRATION, DIGEST)
            fields["metadata/annotations"] = {key: annotations_of(copy).get(key, "") for key in kept}
        else:
            fields |= await _issue(pod, job)
        written = await job.writer.write(pod, copy, fields)
        renew_at = max(_renewal_time(written, job), time.time() + 1)
        self.memory[job.key] = (pod["metadata"]["uid"], int(written["metadata"]["resourceVersion"]), renew_at)
        return renew_at

    def _needs_tokens(self, pod: Json, job: Job) -> bool:
        """Its annotation counts when the pod is placed, since its volumes cannot change."""
        is_here = job.is_members_node(pod["spec"].get("nodeName"))
        if not is_here or is_finished(pod) or not api_access.wanted_tokens(pod["spec"]):
            return False
        if "deletionTimestamp" in pod["metadata"] or not job.link.takes_pods or api_access.support_of(pod):
            return bool(job.copied_uid == pod["metadata"]["uid"])
        return True


async def _issue(pod: Json, job: Job) -> Json:
    meta, issued_at, expires_at, data = pod["metadata"], time.time(), math.inf, {}
    path = SERVICE_ACCOUNTS.path(job.namespace, pod["spec"]["serviceAccountName"], "token")
    for key, wanted in api_access.wanted_tokens(pod["spec"]).items():
        spec = {
            "audiences": [wanted["audience"]] if wanted.get("audience") else [],
            "expirationSeconds": wanted.get("expirationSeconds", DEFAULT_TOKEN_SECONDS),
            "boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": meta["name"], "uid": meta["uid"]},
        }
        request = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenRequest", "spec": spec}
        granted = (await job.state.clusters.kube(HUB).call("POST", path, request))["status"]
        data[key] = base64.b64encode(granted["token"].encode()).decode()
        expires_at = min(expires_at, parse_time(granted["expirationTimestamp"]) or issued_at)
    annotations = {
        f"{_PREFIX}/service-account-for-pod-uid": meta["uid"],
        ISSUED: format_time(issued_at),
        EXPIRATION: format_time(expires_at),
        DIGEST: _digest_of(data),
    }
    return {"data": data, "metadata/annotations": annotations}


def _renewal_time(secret: Json, job: Job) -> float:
    """At once if it has been tampered with. The jitter keeps pods that started together apart."""
    notes = annotations_of(secret)
    issued_at, expires_at = parse_time(notes.get(ISSUED)), parse_time(notes.get(EXPIRATION))
    if not issued_at or not expires_at or notes.get(DIGEST) != _digest_of(secret.get("data", {})):
        return 0
    wait = (expires_at - issued_at) * job.state.settings.token_renewal_share
    return issued_at + wait - min(MAX_JITTER_SECONDS, wait / 10) * int(notes[DIGEST][:2], 16) / 255


def _digest_of(data: dict[str, str]) -> str:
    return digest(repr(sorted(data.items())), 32)

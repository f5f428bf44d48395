"""The shard-proxy for a Pod that has controller-mesh's label. Pure."""

import copy
import re
from collections.abc import Mapping

from sandfleet.kube import Json
from sandfleet.messages.labels import quoted
from sandfleet.resources.sharding import sidecar
from sandfleet.resources.sharding.slices import PROXY_LABEL
from sandfleet.webhook.admission import Refusal
from sandfleet.webhook.settings import WebhookSettings

CONTAINERS_ANNOTATION = "sandfleet.io/proxy-containers"
KUBECONFIG_FLAG_ANNOTATION = "sandfleet.io/proxy-kubeconfig-flag"
PORT_ANNOTATION = "sandfleet.io/proxy-port"
HEALTH_PORT_ANNOTATION = "sandfleet.io/proxy-health-port"


def with_proxy(pod: Json, settings: WebhookSettings) -> Json:
    """The fields of its spec that must change. The proxy's credentials are in a Secret beside the Pod."""
    if sidecar.has_proxy(pod["spec"]):
        return {}
    if not settings.proxy_image:
        raise Refusal("the webhook has no --proxy-image: use `sandfleet shards inject`")
    changed = copy.deepcopy(pod)
    try:
        sidecar.inject_into_pod(changed, _injection(pod["metadata"].get("annotations") or {}, settings))
    except sidecar.InjectionError as error:
        raise Refusal(f"its label {PROXY_LABEL} asks for the shard-proxy, but {error}") from None
    return {name: value for name, value in changed["spec"].items() if value != pod["spec"].get(name)}


def _injection(annotations: Mapping[str, str], settings: WebhookSettings) -> sidecar.Injection:
    port = _port(annotations, PORT_ANNOTATION, sidecar.PORT)
    health_port = _port(annotations, HEALTH_PORT_ANNOTATION, sidecar.HEALTH_PORT)
    if port == health_port:
        raise Refusal(f"{PORT_ANNOTATION} and {HEALTH_PORT_ANNOTATION} must differ")
    if (flag := annotations.get(KUBECONFIG_FLAG_ANNOTATION, "false")) not in ("true", "false"):
        raise Refusal(f"{KUBECONFIG_FLAG_ANNOTATION} must be true or false, not {quoted(flag)}")
    return sidecar.Injection(
        image=settings.proxy_image,
        nats_secret=settings.proxy_nats_secret,
        nats_secret_key=sidecar.NATS_URL_KEY,
        nats_files=sidecar.nats_files(settings.proxy_nats_ca_key, settings.proxy_nats_credentials_key),
        port=port,
        health_port=health_port,
        port_options=(PORT_ANNOTATION, HEALTH_PORT_ANNOTATION),
        containers=re.findall(r"[^,\s]+", annotations.get(CONTAINERS_ANNOTATION, "")),
        kubeconfig_flag=flag == "true",
    )


def _port(annotations: Mapping[str, str], name: str, default: int) -> int:
    text = annotations.get(name, str(default))
    if not (re.fullmatch("[0-9]{4,5}", text) and 1024 <= int(text) <= 65535):
        raise Refusal(f"{name} must be a port from 1024 to 65535, not {quoted(text)}")
    return int(text)

"""How a Sandbox's annotations hold its claim's options for traffic. Pure."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from sandfleet.messages.ports import MAX_HTTPS_PORTS, is_host_mask
from sandfleet.messages.requests import ClaimRequest
from sandfleet.resources import names


@dataclass(frozen=True, slots=True)
class PortOptions:
    mask_request_host: str | None = None
    https_ports: list[int] | None = None
    expose_localhost_ports: bool | None = None
    """None if nobody but the owner gets in, for whom the default is true."""


NO_OPTIONS = PortOptions()
_CHANGE_HOW_PORTS_ARE_REACHED = (
    names.MASK_HOST_ANNOTATION,
    names.HTTPS_PORTS_ANNOTATION,
    names.IDLE_SECONDS_ANNOTATION,
)


def port_annotations(request: ClaimRequest) -> dict[str, str]:
    annotations = {}
    if request.mask_request_host:
        annotations[names.MASK_HOST_ANNOTATION] = request.mask_request_host
    if request.https_ports:
        annotations[names.HTTPS_PORTS_ANNOTATION] = ",".join(map(str, request.https_ports))
    if request.previews or request.expose_localhost_ports is False:
        annotations[names.LOCALHOST_ANNOTATION] = str(request.expose_localhost_ports is not False).lower()
    return annotations


def has_port_options(annotations: Mapping[str, str]) -> bool:
    """Whether they ask for anything but the defaults."""
    is_hidden = annotations.get(names.LOCALHOST_ANNOTATION) == "false"
    return is_hidden or any(name in annotations for name in _CHANGE_HOW_PORTS_ARE_REACHED)


def read_port_options(annotations: Mapping[str, str]) -> PortOptions:
    """Previews show loopback only where the Sandbox says so: its owner may have relied on that being private.

    Anybody who may edit the Sandbox may have edited these, so what is not valid is left out.
    """
    mask, ports = annotations.get(names.MASK_HOST_ANNOTATION), annotations.get(names.HTTPS_PORTS_ANNOTATION)
    localhost = annotations.get(names.LOCALHOST_ANNOTATION)
    is_decided = localhost is not None or names.PREVIEWS_ANNOTATION in annotations
    if not (mask or ports or is_decided):
        return NO_OPTIONS
    return PortOptions(
        mask if mask and is_host_mask(mask) else None,
        [int(port) for port in re.findall(r"\b[0-9]{1,5}\b", ports or "")[:MAX_HTTPS_PORTS]] or None,
        localhost == "true" if is_decided else None,
    )

"""The variables of `egress.pod`."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from sandfleet.egress import pod
from sandfleet.envd.signing import Verifier
from sandfleet.firewall.addresses import Addresses


class Settings(NamedTuple):
    pod_uid: str
    verifier: Verifier
    state_directory: Path
    trust_directory: Path
    outside: Addresses


def read_settings(variables: Mapping[str, str]) -> Settings:
    """Raises ValueError, with the variable's name."""
    for name in (pod.POD_UID_VARIABLE, pod.PUBLIC_KEYS_VARIABLE):
        if not variables.get(name):
            raise ValueError(f"{name} is required")
    try:
        verifier = Verifier(variables[pod.PUBLIC_KEYS_VARIABLE])
    except ValueError as error:
        raise ValueError(f"{pod.PUBLIC_KEYS_VARIABLE} {error}") from None
    try:
        outside = Addresses.of(variables.get(pod.OUTSIDE_VARIABLE, "").replace(",", " ").split())
    except ValueError as error:
        raise ValueError(f"{pod.OUTSIDE_VARIABLE}: {error}") from None
    return Settings(
        variables[pod.POD_UID_VARIABLE],
        verifier,
        Path(variables.get(pod.STATE_DIRECTORY_VARIABLE) or pod.STATE_DIRECTORY),
        Path(variables.get(pod.TRUST_DIRECTORY_VARIABLE) or pod.TRUST_DIRECTORY),
        outside,
    )

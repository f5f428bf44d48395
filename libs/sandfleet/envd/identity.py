"""The headers by which an agent says who it is, and those by which a caller does."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

ACCESS_TOKEN_HEADER = "X-Access-Token"
TRAFFIC_TOKEN_HEADER = "E2B-Traffic-Access-Token"

POD_UID_HEADER = "Sandfleet-Pod-Uid"
BOOT_HEADER = "Sandfleet-Boot"
INITIALISED_HEADER = "Sandfleet-Initialised"
TUNNELS_HEADER = "Sandfleet-Tunnels"
SNAPSHOTS_HEADER = "Sandfleet-Snapshots"
PAUSED_HEADER = "Sandfleet-Paused"
STAGE_HEADER = "Sandfleet-Preparation"


@dataclass(frozen=True, slots=True)
class Identity:
    """On every answer of an agent. Pod addresses get reused, so check `pod_uid` before sending a secret."""

    pod_uid: str
    boot: str  # Random, and new each time that the agent starts.
    initialised: bool
    tunnels: bool = False  # Whether it has the routes of `tunnel`.
    snapshots: bool = False  # Whether it has those of `snapshots` and `pauses`.
    paused: bool = False  # Whether its sandbox is frozen.
    stage: str = ""  # A `preparation.Stage`, if it has a preparation.

    def headers(self) -> dict[str, str]:
        return {
            POD_UID_HEADER: self.pod_uid,
            BOOT_HEADER: self.boot,
            INITIALISED_HEADER: "true" if self.initialised else "false",
            TUNNELS_HEADER: "true" if self.tunnels else "false",
            SNAPSHOTS_HEADER: "true" if self.snapshots else "false",
            PAUSED_HEADER: "true" if self.paused else "false",
            **({STAGE_HEADER: self.stage} if self.stage else {}),
        }

    @classmethod
    def from_headers(cls, headers: Mapping[str, str]) -> Self | None:
        """None if whatever answered is no agent."""
        if POD_UID_HEADER not in headers or BOOT_HEADER not in headers:
            return None
        initialised, tunnels, snapshots, paused = (
            headers.get(name) == "true"
            for name in (INITIALISED_HEADER, TUNNELS_HEADER, SNAPSHOTS_HEADER, PAUSED_HEADER)
        )
        pod_uid, boot, stage = headers[POD_UID_HEADER], headers[BOOT_HEADER], headers.get(STAGE_HEADER, "")
        return cls(pod_uid, boot, initialised, tunnels, snapshots, paused, stage)

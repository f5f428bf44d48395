"""Where things are, outside the namespaces and in them."""

import os
from pathlib import Path

from sandfleet.devstack.programs import cache_directory

REPOSITORY = Path(__file__).resolve().parents[2]
FRAMEWORKS = Path(__file__).with_name("frameworks")

CACHE = cache_directory() / "e2e"
TOOLS = CACHE / "tools"
RUNTIME = CACHE / "runtime"
"""A containerd and a runc that have user namespaces."""
DEBIAN_ROOT = CACHE / "debian"
NODE_JS = CACHE / "nodejs"
OFFLINE = CACHE / "offline"
"""The packages and wheels that builds and sandboxes install, since the namespaces have no way out."""

RUN = CACHE / "run"
"""All that a run writes. It is removed at the end."""
BIN = RUN / "bin"
MEMBER_STATE, MEMBER_LOGS = RUN / "member", RUN / "logs/member"
MEMBER_IMAGES, MEMBER_READY = MEMBER_STATE / "images", MEMBER_STATE / "ready"

MEMBER_VARIABLE = "SANDFLEET_E2E_MEMBER"
IN_MEMBER = MEMBER_VARIABLE in os.environ
"""Whether this process is in the member's namespaces. The places below are those of its own cluster."""
STATE, LOGS = (MEMBER_STATE, MEMBER_LOGS) if IN_MEMBER else (RUN, RUN / "logs")
KUBECONFIG = STATE / "kubeconfig"

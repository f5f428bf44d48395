"""Where things are, outside the namespaces and in them."""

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

STATE = CACHE / "run"
"""All that a run writes. It is removed at the end."""
BIN = STATE / "bin"
LOGS = STATE / "logs"
KUBECONFIG = STATE / "kubeconfig"

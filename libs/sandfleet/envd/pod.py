"""What a Pod that runs the agent is given, and where the agent is found in it."""

ENVD_VERSION = "0.6.4"  # The E2B SDKs turn features on by this number.

AGENT_PORT = 49983
INTERPRETER_PORT = 49999  # Only an address that the SDK uses; the agent serves it on AGENT_PORT.

POD_UID_VARIABLE = "SANDFLEET_AGENT_POD_UID"  # From `metadata.uid`. Required.
PUBLIC_KEYS_VARIABLE = "SANDFLEET_AGENT_PUBLIC_KEYS"  # `Signer.public_keys`. Required.
# From `status.podIP`, since pods of the local stack share one network. Default: $POD_IP, else 127.0.0.1.
HOST_VARIABLE = "SANDFLEET_AGENT_HOST"
PORT_VARIABLE = "SANDFLEET_AGENT_PORT"
# "false" says that 127.0.0.1 and ::1 are the node's, so that no tunnel leads there.
OWN_LOOPBACK_VARIABLE = "SANDFLEET_AGENT_OWN_LOOPBACK"
# "true" starts the default context's kernel at once, so that a pool keeps it warm.
WARM_KERNEL_VARIABLE = "SANDFLEET_AGENT_WARM_KERNEL"
# Where the volumes that outlast a pause are mounted, with colons between.
VOLUMES_VARIABLE = "SANDFLEET_AGENT_VOLUMES"
# A `snapshots.Scope` in JSON. Without it, the agent takes no snapshots.
SNAPSHOT_SCOPE_VARIABLE = "SANDFLEET_AGENT_SNAPSHOT_SCOPE"
# "true" has the agent save its processes with CRIU when a pause asks. It then needs a volume at this path.
CRIU_VARIABLE = "SANDFLEET_AGENT_CRIU"
CRIU_DIRECTORY = "/run/sandfleet-criu"
CRIU_SUPERVISED_VARIABLE = "SANDFLEET_AGENT_SUPERVISED"  # Process 1 sets it for the agent that it starts.
# Set in a Pod with the firewall: the folder of the authorities that commands are to trust.
TRUST_DIRECTORY_VARIABLE = "SANDFLEET_AGENT_TRUST_DIRECTORY"

# Only the local stack's node sets these three.
LISTENER_VARIABLE = "SANDFLEET_AGENT_LISTENER"  # The abstract Unix socket that `listener` asks.
AS_ROOT_VARIABLE = "SANDFLEET_AGENT_AS_ROOT"  # A command that runs its arguments as the sandbox's root.
HOME_VARIABLE = "SANDFLEET_AGENT_HOME"  # The home of the agent's own user, in place of $HOME.

# A volume that the agent and the drivers' sidecars mount at the same path. A driver listens on
# `<directory>/<driver>/csi.sock` and is asked to publish below `<directory>/<driver>/volumes/`.
# A relative path starts at $HOME.
CSI_DIRECTORY_VARIABLE = "SANDFLEET_AGENT_CSI_DIRECTORY"
DEFAULT_CSI_DIRECTORY = "/run/csi"
CSI_SOCKET_NAME = "csi.sock"

# An injected agent. The sandbox image has this folder, and a Pod mounts its copy at the same path.
BUNDLE_DIRECTORY = "/opt/sandfleet-agent"
BUNDLE_PYTHON = f"{BUNDLE_DIRECTORY}/bin/sandfleet-agent"  # So named that `pkill python` spares it.
HOOK_COMMAND = (BUNDLE_PYTHON, "-m", "sandfleet.agent.hook")
IDLE_COMMAND = (BUNDLE_PYTHON, "-m", "sandfleet.agent.idle")  # In place of an image's entrypoint.
# Tells an agent that the image itself starts to leave the port to the injected one.
INJECTED_VARIABLE = "SANDFLEET_AGENT_INJECTED"

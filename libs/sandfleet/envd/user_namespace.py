"""How the agent is told what keeps its root from the node, and the words for a missing user namespace."""

# The pod keeper sets it for a Pod with `hostUsers: false`. A template sets it to vouch for gVisor or Kata.
CONFINED_BY_VARIABLE = "SANDFLEET_AGENT_CONFINED_BY"
BY_USER_NAMESPACE, BY_RUNTIME = "user-namespace", "runtime"

# In the status of each sandbox and pool that cannot have one, where `sandfleet doctor` looks for it.
UNAVAILABLE = "UserNamespaceUnavailable"
NODE_ADVICE = (
    "A node needs Linux 6.3, containerd 2.0 or CRI-O 1.25, and runc 1.2 or crun 1.9, or later ones. "
    "Upgrade it, or give the template a nodeSelector for nodes that have them"
)

"""The two ways in which an agent carries bytes to another port of its sandbox.

**The gateway's tunnel.** On a connection where /health has named the right Pod, the gateway sends
`GET /tunnel?port=&loopback=&viewer=` with `Upgrade: sandfleet-tunnel`. After the 101, the connection carries
the port's bytes, until either end closes it. The agent answers 502 for a closed port, 409 for a server
that may be the machine's (`shared_network`), and 429 at its limit.

The request carries a *proof*, which is made from the access token. An agent without a token takes a *ticket*
instead, which a claimer has signed (`signing`). Each is good for one run of one Pod's agent and nothing else.

**An owner's forward.** `GET /forward?port=` with the access token is a WebSocket whose binary messages are
the port's bytes. The text message `END_OF_STREAM` says that its sender will send no more. The agent
closes once both have said so.
"""

import hmac

from sandfleet.envd.identity import Identity

TUNNEL_PATH = "/tunnel"
PROTOCOL = "sandfleet-tunnel"
PROOF_HEADER = "Sandfleet-Tunnel-Proof"  # One proof for each of the gateway's keys, comma-separated.
LOOPBACK_HEADER = "Sandfleet-Loopback"  # On the 101, if the server does not listen on the Pod's address.

FORWARD_PATH = "/forward"
END_OF_STREAM = "end"


def proof(access_token: str, agent: Identity) -> str:
    message = "\0".join((TUNNEL_PATH, agent.pod_uid, agent.boot))
    return hmac.digest(access_token.encode(), message.encode(), "sha256").hex()

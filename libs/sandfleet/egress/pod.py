"""What a Pod's firewall is given, and where it is found."""

CONTAINER = "sandfleet-firewall"
COMMAND = ("/opt/sandfleet-firewall/bin/python", "-I", "-m", "sandfleet.firewall")  # In the sandbox image.
CONTROL_PORT = 49984
# On loopback. They take only what the ruleset redirects to them.
PROXY_PORT = 49985
NAME_SERVER_PORT = 49986
PORTS = (CONTROL_PORT, PROXY_PORT, NAME_SERVER_PORT)

POD_UID_VARIABLE = "SANDFLEET_FIREWALL_POD_UID"  # From `metadata.uid`. Required.
PUBLIC_KEYS_VARIABLE = "SANDFLEET_FIREWALL_PUBLIC_KEYS"  # `Signer.public_keys`. Required.
# Certificates in PEM, which the proxy and the sandbox trust besides the public authorities.
AUTHORITIES_VARIABLE = "SANDFLEET_FIREWALL_AUTHORITIES"

# A volume in memory that only the firewall mounts. It keeps the configuration across a restart.
STATE_VOLUME = "sandfleet-firewall-state"
STATE_DIRECTORY = "/run/sandfleet-firewall"
STATE_DIRECTORY_VARIABLE = "SANDFLEET_FIREWALL_STATE_DIRECTORY"

# A volume that the firewall writes, and the other containers may only read.
TRUST_VOLUME = "sandfleet-firewall-trust"
TRUST_DIRECTORY = "/run/sandfleet-trust"
TRUST_DIRECTORY_VARIABLE = "SANDFLEET_FIREWALL_TRUST_DIRECTORY"
AUTHORITY_FILE = "authority.pem"  # The certificate that signs the proxy's.
BUNDLE_FILE = "bundle.pem"  # That one and the public authorities.

# On a pool that the local stack has left without a firewall. It says why.
NO_FIREWALL_ANNOTATION = "sandfleet.io/no-firewall-cause"

# Only the local stack's node sets these two.
LISTENER_VARIABLE = "SANDFLEET_FIREWALL_LISTENER"  # The abstract Unix socket that `envd.listener` asks.
# Loopback addresses that lead out of the sandbox, with commas between.
OUTSIDE_VARIABLE = "SANDFLEET_FIREWALL_OUTSIDE"


def trust_variables(directory: str) -> dict[str, str]:
    """The variables by which programs find the authorities to trust. Node adds its file to its own list."""
    bundles = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT")
    return dict.fromkeys(bundles, f"{directory}/{BUNDLE_FILE}") | {
        "NODE_EXTRA_CA_CERTS": f"{directory}/{AUTHORITY_FILE}"
    }

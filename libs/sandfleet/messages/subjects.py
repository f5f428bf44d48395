"""Every subject and stream name, and how outside text becomes a subject token."""

import hashlib
import re

NOBODY = "_"
MAX_TOKEN_CHARS = 255

OBJECTS_STREAMS = "SANDFLEET_OBJECTS_"
CLAIMS_STREAM = "SANDFLEET_CLAIMS"
RESULTS_STREAM = "SANDFLEET_RESULTS"
EVENTS_STREAM = "SANDFLEET_EVENTS"
AUDIT_STREAM = "SANDFLEET_AUDIT"
RECORDS_STREAM = "SANDFLEET_RECORDS"
ENDINGS_STREAM = "SANDFLEET_ENDINGS"
REPORTS_STREAM = "SANDFLEET_REPORTS"
ROUTES_STREAM = "SANDFLEET_ROUTES"

OBJECTS = "sandfleet.objects"
SUBMIT = "sandfleet.claims.submit"
RELEASE = "sandfleet.claims.release"
RESULT = "sandfleet.claims.result"
API = "sandfleet.api"
ADMIN = "sandfleet.admin"
EVENTS = "sandfleet.events"
AUDIT = "sandfleet.audit"

# Nothing under `internal` is part of the contract.
INTERNAL = "sandfleet.internal"
STATUS = f"{INTERNAL}.status"
WATCH = f"{INTERNAL}.watch"
HEARTBEATS = f"{WATCH}.all"
FORGET = f"{INTERNAL}.forget"
INVENTORY_CHANGED = f"{INTERNAL}.inventory-changed"
ROUTES = f"{INTERNAL}.routes"
FORWARDED_CLAIMS = f"{INTERNAL}.claims"
RECORDS = f"{INTERNAL}.records"
ENDINGS = f"{INTERNAL}.endings"
REPORTS = f"{INTERNAL}.reports"
PEERS = f"{INTERNAL}.peers"
INIT = f"{INTERNAL}.init"
WAKE = f"{INTERNAL}.wake"
FAILED_REQUESTS = f"{INTERNAL}.failed-requests"
GATEWAY_UPTIME = f"{INTERNAL}.gateway-uptime"
ENDED = f"{INTERNAL}.ended"
PORT_OPTIONS = f"{INTERNAL}.port-options"
LINKS = f"{INTERNAL}.links"
E2B_REPLICAS = f"{INTERNAL}.e2b"
ANY_E2B_REPLICA = f"{E2B_REPLICAS}.any"
# Of the ids of the E2B API's claims. One that only a single replica can ask for goes on with its name.
E2B_CLAIM_PREFIX = "e2b-"
E2B_REPLICA_CLAIM_PREFIX = f"{E2B_CLAIM_PREFIX}via-"
# Of the ids of the claims in which templates are built.
BUILD_CLAIM_PREFIX = "template-build-"

# On a result: `request_tag` of the body that it answers.
REQUEST_TAG_HEADER = "Sandfleet-Request"

IDENTIFIER_PATTERN = r"^[A-Za-z0-9]([A-Za-z0-9_-]{0,61}[A-Za-z0-9])?$"
IDENTIFIER_RULE = "1-63 of A-Z, a-z, 0-9, _ and -, with a letter or digit at each end"
_IDENTIFIER = re.compile(IDENTIFIER_PATTERN)
_PLAIN = re.compile(rf"[A-Za-z0-9.-]{{1,{MAX_TOKEN_CHARS}}}")
_NEEDS_ESCAPE = re.compile(rb"[^A-Za-z0-9.-]")


def is_identifier(text: object) -> bool:
    """Whether this may be an owner or a claim id, which stand in subjects as they are."""
    return isinstance(text, str) and _IDENTIFIER.fullmatch(text) is not None


def token(text: str) -> str:
    """One subject token for any text. Readers take identity from the body, so it need not be reversible."""
    if _PLAIN.fullmatch(text):
        return text.replace(".", "_")
    raw = text.encode(errors="surrogatepass")
    escaped = _NEEDS_ESCAPE.sub(lambda byte: b"=%02X" % byte[0][0], raw).decode().replace(".", "_")
    if len(escaped) > MAX_TOKEN_CHARS:
        # Escaping never gives "==", so a hashed name cannot equal a plain one.
        return f"{escaped[:64]}=={hashlib.sha256(raw).hexdigest()[:32]}"
    return escaped or NOBODY


def objects_stream(cluster: str) -> str:
    return f"{OBJECTS_STREAMS}{token(cluster)}"


def resource_tokens(group: str, version: str, plural: str) -> str:
    return ".".join(map(token, (group or "core", version, plural)))


def request_tag(body: bytes) -> str:
    """Returns a short hash of a request's body, by which a result names its request."""
    return hashlib.sha256(body).hexdigest()[:16]

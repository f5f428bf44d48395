"""Its addresses and names. The addresses are those for documentation, which count as public."""

from tests.e2e.places import LOGS, STATE

API, FILES, NAME_SERVER, OTHER = "203.0.113.10", "203.0.113.11", "203.0.113.53", "198.51.100.20"
API_6, OTHER_6 = "2001:db8:1::10", "2001:db8:2::20"
PRIVATE = "192.168.77.10"
"""A server of the company's own."""
ADDRESSES = (API, FILES, NAME_SERVER, OTHER, API_6, OTHER_6, PRIVATE)
RANGE_6 = "2001:db8::/32"
ECHO_PORT = 7000
"""Of TCP and of UDP. Each address also serves DNS, HTTP and HTTPS."""

NAMES = {
    "api.example.com": API,
    "neighbour.example.org": API,
    "files.example.com": FILES,
    "eu.files.example.com": FILES,
    "a.b.files.example.com": FILES,
    "inside.files.example.com": PRIVATE,
    "other.example.org": OTHER,
    "six.example.com": API_6,
}

FOLDER = STATE / "internet"
AUTHORITY, CERTIFICATE, KEY = FOLDER / "authority.pem", FOLDER / "server.pem", FOLDER / "server.key"
ARRIVALS = LOGS / "internet.jsonl"

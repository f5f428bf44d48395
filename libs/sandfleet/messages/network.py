"""A sandbox's rules for what leaves it. They are E2B's, under E2B's names."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, field_validator, model_validator

from sandfleet.messages import destinations
from sandfleet.messages.base import Model
from sandfleet.messages.labels import quoted

MAX_ENTRIES = 1024
MAX_DNS_SERVERS = 8
MAX_HOSTS = 32
MAX_HEADERS = 20
MAX_HEADER_NAME_CHARS = 128
MAX_HEADER_VALUE_CHARS = 8192
# The rules are an annotation, and an object's annotations may take 256 KiB together.
MAX_RULES_BYTES = 64 << 10

# These say where a request goes, where it ends, or what becomes of its connection.
FRAMING_HEADERS = frozenset(
    {
        *("connection", "content-length", "expect", "host", "keep-alive", "proxy-connection"),
        *("te", "trailer", "transfer-encoding", "upgrade"),
    }
)
_HEADER_NAME = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]*")
_HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")
_CHECKED = ConfigDict(extra="forbid", strict=True, hide_input_in_errors=True)


def is_header_value(text: str) -> bool:
    return _HEADER_VALUE.fullmatch(text) is not None


def _without_repeats(entries: list[str]) -> list[str]:
    return list(dict.fromkeys(entries))


class Transform(Model):
    model_config = _CHECKED

    headers: dict[str, str] = Field(max_length=MAX_HEADERS, repr=False)
    """Set on each HTTPS request. In a value, ${e2b.secrets.NAME} stands for that secret."""

    @field_validator("headers")
    @classmethod
    def _are_headers(cls, given: dict[str, str]) -> dict[str, str]:
        headers: dict[str, str] = {}
        for name, value in ((name.strip(), value.strip()) for name, value in given.items()):
            # No message may show a value, and "Name: value" holds one.
            valid = _HEADER_NAME.findall(name)[0]
            if valid != name or not 0 < len(name) <= MAX_HEADER_NAME_CHARS:
                raise ValueError(
                    f"the name that begins {quoted(valid, 32)} must be 1-{MAX_HEADER_NAME_CHARS} letters, "
                    "digits and marks such as - and _, without a colon or a space"
                )
            if name.lower() in FRAMING_HEADERS:
                raise ValueError(f"{name} cannot be set, since HTTP needs it to carry the request")
            if name.lower() in map(str.lower, headers):
                raise ValueError(f"{name} is given twice")
            if len(value) > MAX_HEADER_VALUE_CHARS or not is_header_value(value):
                raise ValueError(
                    f"the value of {name} must be one line of at most {MAX_HEADER_VALUE_CHARS} "
                    "printable ASCII characters"
                )
            headers[name] = value
        return headers


class HostRule(Model):
    model_config = _CHECKED

    transform: Transform
    """What is done to each request."""


Destinations = Annotated[
    list[Annotated[str, AfterValidator(destinations.destination)]],
    Field(max_length=MAX_ENTRIES),
    AfterValidator(_without_repeats),
]
Ranges = Annotated[
    list[Annotated[str, AfterValidator(destinations.address_range)]],
    Field(max_length=MAX_ENTRIES),
    AfterValidator(_without_repeats),
]
NameServers = Annotated[
    list[Annotated[str, AfterValidator(destinations.address)]],
    Field(max_length=MAX_DNS_SERVERS),
    AfterValidator(_without_repeats),
]
HostRules = Annotated[dict[str, Annotated[list[HostRule], Field(max_length=1)]], Field(max_length=MAX_HOSTS)]


class NetworkRules(Model):
    """An allow wins, then a deny, and the rest is allowed."""

    model_config = _CHECKED

    allow_internet_access: bool | None = None
    """False is the same as 0.0.0.0/0 in denyOut."""
    allow_out: Destinations | None = None
    """Addresses, ranges, domains and wildcards such as *.example.com."""
    deny_out: Ranges | None = None
    """Addresses and ranges. 0.0.0.0/0 closes IPv6 too."""
    dns_servers: NameServers | None = None
    """The name servers that are asked for allowed domains. By default the cluster's."""
    rules: HostRules | None = None
    """From a domain or a wildcard to the headers that its HTTPS requests get. It allows nothing."""

    @model_validator(mode="before")
    @classmethod
    def _asks_for_no_proxy(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        spellings = ("egressProxy", "egress_proxy")
        if any(given.get(name) is not None for name in spellings):
            raise ValueError("egressProxy is not supported: a sandbox's connections leave from its own Pod")
        return {name: value for name, value in given.items() if name not in spellings}

    @field_validator("rules")
    @classmethod
    def _name_domains(cls, given: dict[str, list[HostRule]] | None) -> dict[str, list[HostRule]] | None:
        if given is None:
            return None
        rules: dict[str, list[HostRule]] = {}
        for text, host_rules in given.items():
            if (host := destinations.domain(text)) in rules:
                raise ValueError(f"{quoted(host)} is given twice")
            rules[host] = host_rules
        return rules

    @model_validator(mode="after")
    def _can_be_kept(self) -> Self:
        if self.allowed_domains and not self.denies_all:
            raise ValueError(
                f"allowOut has the domain {quoted(self.allowed_domains[0])}, but the rest is allowed too; "
                f"add {destinations.ALL_IPV4} to denyOut, or set allowInternetAccess to false"
            )
        if (size := len(self.encode())) > MAX_RULES_BYTES:
            raise ValueError(f"{size} bytes of rules is over the limit of {MAX_RULES_BYTES >> 10} KiB")
        return self

    @property
    def allowed_ranges(self) -> list[str]:
        return [entry for entry in self.allow_out or () if destinations.is_range(entry)]

    @property
    def allowed_domains(self) -> list[str]:
        return [entry for entry in self.allow_out or () if not destinations.is_range(entry)]

    @property
    def denies_all(self) -> bool:
        """Nothing is reached but what allowOut names."""
        return self.allow_internet_access is False or destinations.covers_ipv4(self.deny_out or ())

    @property
    def needs_firewall(self) -> bool:
        """False for rules that ask for no more than a sandbox without a firewall does."""
        denies = self.allow_internet_access is False or self.deny_out
        return bool(denies or self.dns_servers or any(self.headers()))

    @property
    def has_headers(self) -> bool:
        return any(self.headers())

    def headers(self) -> Iterator[tuple[str, str, str]]:
        """Each header's host, name and value."""
        for host, host_rules in (self.rules or {}).items():
            for rule in host_rules:
                yield from ((host, name, value) for name, value in rule.transform.headers.items())

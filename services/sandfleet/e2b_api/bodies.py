"""E2B's request bodies. A field that asks for what we cannot do is refused by name, never ignored."""

import json
from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, ValidationError

from sandfleet.e2b_api.errors import ApiError, unsupported
from sandfleet.messages.base import Model
from sandfleet.messages.labels import quoted
from sandfleet.messages.requests import MAX_LIFETIME_SECONDS, MAX_RETENTION_SECONDS
from sandfleet.messages.snapshots import MAX_FORK_COUNT, NO_MEMORY

DEFAULT_TIMEOUT_SECONDS = 300
LONGEST_RETENTION_SECONDS = 36_525 * 86400  # 100 years.

_MISPLACED = "it is allow_internet_access, at the top of the body"
# With false, each of these asks for a restriction, which must not be passed over.
_RESTRICT_WHEN_FALSE = {
    "allowInternetAccess": _MISPLACED,
    "allow_internet_access": _MISPLACED,
    "allowPublicTraffic": "only a create takes it, in network",
}
_WHY_NOT = {"egressProxy": "a sandbox's connections leave from its own Pod", **_RESTRICT_WHEN_FALSE}

Seconds = Annotated[int, Field(ge=1, le=MAX_LIFETIME_SECONDS)]
RetentionSeconds = Annotated[int, Field(ge=3600, le=LONGEST_RETENTION_SECONDS)]


class Body(Model):
    model_config = ConfigDict(extra="allow", strict=True)

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            # Not orjson, which refuses the lone surrogates that metadata may hold.
            fields = json.loads(raw.strip() or b"{}", object_hook=_without_nulls)
            body = cls.model_validate({} if fields is None else fields, by_name=False)
        except ValidationError as error:
            problem = error.errors()[0]  # Never the input, which may be a secret.
            field = quoted(".".join(map(str, problem["loc"])) or "body")
            raise ApiError(400, f"{field}: {problem['msg']}") from None
        except (ValueError, RecursionError):
            raise ApiError(400, "the body is not JSON in UTF-8") from None
        body.refuse_what_we_lack("")
        return body

    def refuse_what_we_lack(self, prefix: str) -> None:
        """An unknown field that is empty or false asks for nothing. `mcp: {}` turns MCP on."""
        for name, value in (self.model_extra or {}).items():
            if value or name in ("mcp", *_RESTRICT_WHEN_FALSE) or (value == 0 and value is not False):
                raise unsupported(quoted(prefix + name), _WHY_NOT.get(name, ""))
        for name, field in type(self).model_fields.items():
            value = getattr(self, name)
            for part in value if isinstance(value, list) else [value]:
                if isinstance(part, Body):
                    part.refuse_what_we_lack(f"{prefix}{field.alias}.")


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    """A null stands for a field that is left out, except that a retention of null is for ever."""
    return {
        key: value for key, value in fields.items() if value is not None or key == "pausedRetentionSeconds"
    }


class Egress(Body):
    """The claim's own checks read each entry."""

    allow_out: list[str] | None = None
    deny_out: list[str] | None = None
    dns_servers: list[str] | None = None
    rules: dict[str, list[dict[str, Any]]] | None = Field(default=None, repr=False)

    def as_rules(self) -> dict[str, Any]:
        """As Sandfleet takes them. E2B also takes a rule that sets no header."""
        rules = self.rules and {
            host: [each for each in host_rules if each not in ({}, {"transform": {}})]
            for host, host_rules in self.rules.items()
        }
        given = {"allowOut": self.allow_out, "denyOut": self.deny_out, "dnsServers": self.dns_servers}
        return {name: value for name, value in (given | {"rules": rules}).items() if value is not None}


class NetworkUpdate(Egress):
    allow_internet_access: bool | None = Field(default=None, alias="allow_internet_access")

    def as_rules(self) -> dict[str, Any]:
        return super().as_rules() | {"allowInternetAccess": self.allow_internet_access}


class Network(Egress):
    allow_public_traffic: bool = True
    expose_localhost_ports: bool = True
    mask_request_host: str = ""
    https_ports: list[int] = Field(default_factory=list)


class AutoResume(Body):
    enabled: bool = False


class Volume(Body):
    name: str
    path: str


class Retention(Body):
    paused_retention_seconds: RetentionSeconds | None = None

    @property
    def retention_seconds(self) -> int | None:
        """As Sandfleet takes it. None if the body names none."""
        is_given = "paused_retention_seconds" in self.model_fields_set
        return (self.paused_retention_seconds or MAX_RETENTION_SECONDS) if is_given else None


class Sized(Body):
    cpu_count: int | None = Field(default=None, ge=1)
    memory_mb: int | None = Field(default=None, ge=1, alias="memoryMB")


class NewSandbox(Retention, Sized):
    template_id: str = Field(alias="templateID")
    timeout: Seconds | None = None
    metadata: dict[str, str] = Field(default_factory=dict)
    env_vars: dict[str, str] = Field(default_factory=dict, repr=False)
    auto_pause: bool = False
    auto_pause_memory: bool | None = None
    auto_resume: AutoResume | None = None
    secure: bool = True
    """Every sandbox needs its token, and an SDK that did not ask for one sends it all the same."""
    allow_internet_access: bool = Field(default=True, alias="allow_internet_access")
    network: Network = Field(default_factory=Network)
    volume_mounts: list[Volume] = Field(default_factory=list)

    @property
    def network_rules(self) -> dict[str, Any] | None:
        """None if it sets no rule. SDKs send true and empty lists unasked, which must not open a sandbox."""
        rules = self.network.as_rules()
        if not self.allow_internet_access:
            return rules | {"allowInternetAccess": False}
        return rules if any(rules.values()) else None


class Pause(Body):
    memory: bool | None = None
    require_healthy_guest: bool = False
    """Every pause does: one that the agent does not answer fails."""


class Connect(Sized):
    timeout: Seconds | None = None
    memory: bool = True
    auto_pause: bool = False
    """Of the oldest route."""


class Saving(Body):
    """The SDKs send `memory` only if their caller gives a mode."""

    memory: bool | None = None

    def refuse_what_we_lack(self, prefix: str) -> None:
        super().refuse_what_we_lack(prefix)
        if self.memory:
            raise unsupported("memory=true", f'{NO_MEMORY}; leave the mode out, or pass "filesystem"')


class NewSnapshot(Saving):
    name: str = ""


class NewFork(Saving):
    count: int = Field(default=1, ge=1, le=MAX_FORK_COUNT)
    timeout: Seconds | None = None


class Timeout(Body):
    timeout: Annotated[int, Field(ge=0, le=MAX_LIFETIME_SECONDS)]

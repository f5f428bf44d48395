"""A claim's request and its resulting sandbox, as both clients share them."""

import secrets
from typing import Any, Self, cast
from urllib.parse import urlsplit

from pydantic import Field, PrivateAttr

from sandfleet.client.options import ClaimOptions, request_fields
from sandfleet.envd.waking import PASSIVE
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.ports import AGENT_PORTS
from sandfleet.messages.replies import ClaimMetrics, ClaimResult, SandboxInfo, State
from sandfleet.messages.requests import ClaimRequest


def claim_request(pool: str | None, options: ClaimOptions) -> ClaimRequest:
    fields = request_fields(options, ClaimOptions)
    if fields.get("id") is None:
        fields["id"] = f"c-{secrets.token_hex(8)}"
    return ClaimRequest.check(fields | {"pool": pool})


def check_port(port: int, *, lowest: int = 1) -> None:
    if type(port) is not int or not lowest <= port < 65536:
        raise SandfleetError(Code.INVALID, f"a port must be a number from {lowest} to 65535, not {port!r}")


class ClaimedSandbox(SandboxInfo):
    """A sandbox's fields, with the `metrics` of its claim and the means to reach its ports."""

    metrics: ClaimMetrics = Field(default_factory=ClaimMetrics)
    _is_passive: bool = PrivateAttr(default=False)

    @classmethod
    def from_result(cls, result: ClaimResult) -> Self:
        """Returns the sandbox in a claim's `result`, or raises the result's error."""
        fields: dict[str, Any] = dict(vars(result.sandbox)) if result.sandbox else {}
        metrics = result.metrics or ClaimMetrics()
        if error := result.error:
            if error.code != Code.SETUP_FAILED:
                raise SandfleetError(error.code, error.message, error.retryable)
            failure = SetupFailed(error.code, error.message, error.retryable)
            failure.sandbox = ClaimedSandbox.model_construct(**fields, metrics=metrics) if fields else None
            raise failure
        return cast("Self", cls.model_construct(**fields, metrics=metrics))

    def passively(self) -> Self:
        """Returns a copy whose calls never resume the sandbox, and whose looks do not count as its use.

        Those looks are reading files and folders, and listing commands or reading their output.
        """
        passive = self.model_copy()
        passive._is_passive = True
        return passive

    def url_for(self, port: int, path: str = "/") -> str:
        """Returns the gateway's URL for `path` on a `port`. Raises `wrong_state` if the sandbox has ended."""
        self._check_reachable()
        return f"{self.url}/{port}/{path.removeprefix('/')}"

    @property
    def headers(self) -> dict[str, str]:
        """The headers for a request to `url_for`. Raises `wrong_state` if the sandbox has ended."""
        self._check_reachable()
        return {"X-Access-Token": self.token or ""} | (PASSIVE if self._is_passive else {})

    @property
    def preview_headers(self) -> dict[str, str]:
        """Headers that open its ports but run no commands. Raises `wrong_state` without previews."""
        if not self.preview_token:
            raise SandfleetError(Code.WRONG_STATE, f"sandbox {self.id} has ended, or has no previews")
        return {"E2B-Traffic-Access-Token": self.preview_token}

    def preview_host(self, port: int) -> str:
        """Returns the host that leads to a `port`. Raises `wrong_state` without previews or their domain."""
        self._check_previewed(port)
        if not self.preview_domain:
            raise SandfleetError(Code.WRONG_STATE, "previews have no domain: give the claimer --domain")
        return f"{port}-{self.id}.{self.preview_domain}"

    def preview_url(self, port: int, path: str = "/") -> str:
        """Returns the URL to give others for `path` on a `port`. Raises `wrong_state` without previews."""
        self._check_previewed(port)
        if not self.preview_domain:
            return self.url_for(port, path)
        return f"{urlsplit(self.url or '').scheme}://{self.preview_host(port)}/{path.removeprefix('/')}"

    def _check_previewed(self, port: int) -> None:
        check_port(port)
        if port in AGENT_PORTS:
            raise SandfleetError(Code.INVALID, f"{port} is the agent's port, which has no preview")
        self._check_reachable()
        if not self.previews:
            raise SandfleetError(Code.WRONG_STATE, f"sandbox {self.id} was claimed without previews")

    def check_unspent(self, what: str) -> None:
        """Raises `wrong_state`, and advises a new `what`, if a repeated claim's sandbox has ended."""
        if self.state == State.ENDED:
            message = f"claim {self.claim} was served before, and its sandbox is ended ({self.reason})"
            raise SandfleetError(Code.WRONG_STATE, f"{message}; use a new {what}")

    def _become(self, info: SandboxInfo) -> None:
        for field in SandboxInfo.model_fields:
            setattr(self, field, getattr(info, field))

    def _check_reachable(self) -> None:
        if not self.url or not self.token:
            raise SandfleetError(Code.WRONG_STATE, f"sandbox {self.id} is {self.state} ({self.reason})")


class SetupFailed(SandfleetError):
    """A claim failed with `setup_failed`."""

    sandbox: ClaimedSandbox | None = None
    """With `reserve_failed_sandbox`, the one that was kept. It is yours to release."""

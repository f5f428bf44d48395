"""What the async and the sync client share about a claim: its options, its request and its sandbox."""

import secrets
from typing import Any, Self, TypedDict, cast

from pydantic import Field
from pydantic.alias_generators import to_camel

from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import ClaimMetrics, ClaimResult, SandboxInfo, State
from sandfleet.messages.requests import ClaimRequest


class ClaimOptions(TypedDict, total=False):
    id: str | None
    """Random by default. Give one to make the claim safe to repeat from another process."""
    namespace: str | None
    timeout_seconds: float | None
    lifetime_seconds: float | None
    wait: bool | None
    create_on_no_stock: bool | None
    speculate: bool | None
    image: str | None
    wait_ready_timeout_seconds: float | None
    reserve_failed_sandbox: bool | None
    pause_on_expiry: bool | None
    accept_data_loss: bool | None
    batch: str | None
    labels: dict[str, str] | None
    annotations: dict[str, str] | None
    env_vars: dict[str, str] | None
    dynamic_volumes_mount: list[dict[str, Any]] | None
    """Each with pvName, mountPath and perhaps readOnly."""
    skip_init_runtime: bool | None
    required_features: list[str] | None
    previews: str | None
    clusters: list[str] | None
    cluster_selector: str | None


def claim_request(pool: str, options: ClaimOptions) -> ClaimRequest:
    if unknown := sorted(options.keys() - ClaimOptions.__annotations__.keys()):
        known = ", ".join(ClaimOptions.__annotations__)
        raise SandfleetError(Code.INVALID, f"{unknown[0]}: unknown option, the options are {known}")
    fields: dict[str, Any] = {to_camel(name): value for name, value in options.items()}
    if fields.get("id") is None:
        fields["id"] = f"c-{secrets.token_hex(8)}"
    return ClaimRequest.check(fields | {"pool": pool})


class ClaimedSandbox(SandboxInfo):
    metrics: ClaimMetrics = Field(default_factory=ClaimMetrics)

    @classmethod
    def from_result(cls, result: ClaimResult) -> Self:
        """Raises the result's error."""
        fields: dict[str, Any] = dict(vars(result.sandbox)) if result.sandbox else {}
        metrics = result.metrics or ClaimMetrics()
        if error := result.error:
            if error.code != Code.SETUP_FAILED:
                raise SandfleetError(error.code, error.message, error.retryable)
            failure = SetupFailed(error.code, error.message, error.retryable)
            failure.sandbox = ClaimedSandbox.model_construct(**fields, metrics=metrics) if fields else None
            raise failure
        return cast("Self", cls.model_construct(**fields, metrics=metrics))

    def url_for(self, port: int, path: str = "/") -> str:
        self._check_reachable()
        return f"{self.url}/{port}/{path.removeprefix('/')}"

    @property
    def headers(self) -> dict[str, str]:
        """What a request through the gateway must carry."""
        self._check_reachable()
        return {"X-Access-Token": self.token or ""}

    @property
    def preview_headers(self) -> dict[str, str]:
        """For whoever may see its ports, but run no commands."""
        if not self.preview_token:
            raise SandfleetError(Code.WRONG_STATE, f"sandbox {self.id} has ended, or has no previews")
        return {"E2B-Traffic-Access-Token": self.preview_token}

    def check_unspent(self, what: str) -> None:
        """For the result of a claim, which has ended already only if the claim is a repeat."""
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

"""Where an owner whose SandboxOwner names no namespaces may have templates."""

from dataclasses import dataclass

from sandfleet.bus import Bus, BusError
from sandfleet.messages.errors import Code, SandfleetError
from sandfleet.messages.replies import Reply
from sandfleet.messages.requests import PoolsRequest
from sandfleet.messages.verbs import subject_of
from sandfleet.template_builder.state import State

PUBLISHES = (subject_of("pools", "*"),)
ANSWER_SECONDS = 5
# Sorts after every pool, so that the reply lists none.
_PAST_THE_END = "~"


@dataclass(frozen=True)
class DefaultNamespaces:
    """The default is the claimer's setting. Asking it means that the two can never differ."""

    state: State
    bus: Bus

    async def check(self, owner: str, namespace: str, *, is_tenant: bool = False) -> None:
        if self.state.names_namespaces(owner):
            return
        # An open default has only ever let a tenant start Pods where an administrator has put pools.
        if is_tenant and not self.state.provided_in.count(namespace):
            message = f"{namespace} has no pools, and is not among the namespaces of the tenant {owner}"
            raise SandfleetError(Code.FORBIDDEN, message)
        request = PoolsRequest(namespace=namespace, page_token=_PAST_THE_END)
        try:
            answer = await self.bus.request(
                subject_of("pools", owner), request.encode(), timeout=ANSWER_SECONDS
            )
        except BusError:
            raise SandfleetError(
                Code.UNAVAILABLE, "no claimer answers: templates need that service"
            ) from None
        if error := Reply.model_validate_json(answer).error:
            raise SandfleetError(error.code, error.message, error.retryable)

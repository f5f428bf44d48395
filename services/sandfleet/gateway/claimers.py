"""What the gateway asks of a claimer when it meets an agent that has no token, and what it tells them."""

from collections import OrderedDict

from sandfleet.bus import Bus, BusError
from sandfleet.envd.identity import Identity
from sandfleet.gateway.address import Refusal
from sandfleet.gateway.agent_socket import NotThere
from sandfleet.messages import subjects
from sandfleet.messages.internal import FailedRequest, InitNeed, InitReply

ANSWER_SECONDS = 10
REMEMBERED_TICKETS = 10_000


class Claimers:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._tickets: OrderedDict[str, tuple[Identity, str]] = OrderedDict()

    async def initialise(self, sandbox: str) -> None:
        await self._ask(InitNeed(sandbox=sandbox))

    async def tunnel_ticket(self, sandbox: str, agent: Identity) -> str:
        holder, ticket = self._tickets.get(sandbox, (None, ""))
        if holder != agent or not ticket:
            ticket = (await self._ask(InitNeed(sandbox=sandbox, ticket_for=agent.boot))).ticket or ""
            self._tickets[sandbox] = (agent, ticket)
            if len(self._tickets) > REMEMBERED_TICKETS:
                self._tickets.popitem(last=False)
        return ticket

    def forget_ticket(self, sandbox: str) -> None:
        self._tickets.pop(sandbox, None)

    async def tell(self, failure: FailedRequest) -> None:
        await self._bus.publish_best_effort(subjects.FAILED_REQUESTS, failure.encode())

    async def _ask(self, need: InitNeed) -> InitReply:
        try:
            answer = await self._bus.request(subjects.INIT, need.encode(), timeout=ANSWER_SECONDS)
        except BusError:
            raise NotThere("its agent is not initialised: no claimer has done that in time") from None
        reply = InitReply.model_validate_json(answer)
        if (error := reply.error) and error.retryable:
            raise NotThere(f"its agent is not initialised: {error.message}")
        if error:
            raise Refusal(502, f"the agent of sandbox {need.sandbox} is not initialised: {error.message}")
        return reply

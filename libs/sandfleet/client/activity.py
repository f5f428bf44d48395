"""The calls about pools and waiting claims that owners and the administrator share."""

from typing import Annotated, TypedDict

from sandfleet.client.link import Link
from sandfleet.client.options import Text, request_fields
from sandfleet.messages.activity import (
    PoolActivity,
    PoolActivityReply,
    PoolActivityRequest,
    WaitingClaims,
    WaitingClaimsReply,
    WaitingClaimsRequest,
)


class ActivityOptions(TypedDict, total=False):
    pool: Annotated[Text, "Only the pool of this name."]
    since_seconds: Annotated[float | None, "How far back, up to an hour. By default 15 minutes."]


async def read_activity(
    link: Link, verb: str, namespace: str | None, options: ActivityOptions
) -> list[PoolActivity]:
    request = PoolActivityRequest.check({"namespace": namespace, **request_fields(options, ActivityOptions)})
    return [pool async for page in link.pages(verb, request, PoolActivityReply) for pool in page.pools]


async def read_waiting(link: Link, verb: str, namespace: str | None) -> list[WaitingClaims]:
    request = WaitingClaimsRequest.check({"namespace": namespace})
    return (await link.ask(verb, request, WaitingClaimsReply)).waiting

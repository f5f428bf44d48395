"""Takes a member out of the hub, and its account out of the member."""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from sandfleet.kube import Json, Kube, NotFound
from sandfleet.messages.labels import is_subdomain, quoted
from sandfleet.resources.names import PEDIA_CLUSTERS, SYSTEM_NAMESPACE
from sandfleet.resources.registration import hub_objects
from sandfleet.resources.registration.account import Account
from sandfleet.resources.registration.contexts import cluster_id, connect
from sandfleet.resources.registration.errors import RegistrationError, in_hub, in_member, suggestion
from sandfleet.resources.registration.status import POLL_SECONDS


@dataclass(frozen=True)
class Unregistered:
    removed_from_hub: list[str]
    removed_from_member: list[str]
    left_in_member: list[str]


async def unregister(
    hub: Kube,
    name: str,
    *,
    seconds: float,
    context: str | None = None,
    kubeconfig: str | None = None,
    system_namespace: str = SYSTEM_NAMESPACE,
) -> Unregistered:
    """Waits up to `seconds` until the PediaCluster is gone; with 0, not at all."""
    if not is_subdomain(name):
        raise RegistrationError(f"{quoted(name)} cannot be the name of a cluster")
    cluster = hub_objects.pedia_cluster(name)
    secret = hub_objects.credentials_secret(name, system_namespace)
    with in_hub():
        present = await hub.get(PEDIA_CLUSTERS, "", name)
        account = Account(name, await cluster_id(hub))
    from_hub, from_member = [], []
    async with AsyncExitStack() as cleanup:
        if context is not None:
            member = await cleanup.enter_async_context(await connect(kubeconfig, context))
            with in_member(context):
                member_id = await cluster_id(member)
            if present and hub_objects.recorded_member_id(present) not in (None, member_id):
                raise RegistrationError(f"the context {context} is not the cluster that was added as {name}")
        with in_hub():
            if present:
                await _delete(hub, present, seconds)
                from_hub.append(cluster)
            # The garbage collector may not be first, and knows nothing of an interrupted registration.
            if await secret.delete(hub) or (present and cluster.is_ours(present)):
                from_hub.append(secret)
        if context is not None:
            with in_member(context):
                from_member = await account.delete(member)
    if not from_hub and not from_member:
        with in_hub():
            known = [obj["metadata"]["name"] async for obj in hub.items(PEDIA_CLUSTERS)]
        raise RegistrationError(f"no cluster named {name} is registered{suggestion(name, known)}")
    left = account.objects if context is None and secret in from_hub else ()
    return Unregistered(list(map(str, from_hub)), list(map(str, from_member)), list(map(str, left)))


async def _delete(hub: Kube, cluster: Json, seconds: float) -> None:
    name, uid = cluster["metadata"]["name"], cluster["metadata"]["uid"]
    with suppress(NotFound):
        await hub.delete(PEDIA_CLUSTERS, "", name, uid=uid)
    deadline = time.monotonic() + seconds
    while seconds and (now := await hub.get(PEDIA_CLUSTERS, "", name)) and now["metadata"]["uid"] == uid:
        if time.monotonic() > deadline:
            raise RegistrationError(
                f"{name} is still being removed after {seconds:g} s. It goes once cluster-synchro has "
                "deleted its inventory: see `sandfleet status`, then repeat this command"
            )
        await asyncio.sleep(POLL_SECONDS)

"""Takes a member out of the hub, and its account and connector out of the member."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass

from sandfleet.kube import HUB, CredentialsError, Json, Kube, KubeError, NotFound
from sandfleet.messages.labels import is_subdomain, quoted
from sandfleet.resources import conditions
from sandfleet.resources.fleet.connections import read_connection
from sandfleet.resources.fleet.connector import ALL, CONNECTOR_ANNOTATION
from sandfleet.resources.fleet.members import ABANDON_ANNOTATION, WORKLOAD_FINALIZERS, Member
from sandfleet.resources.fleet.workloads import count_workloads, in_words
from sandfleet.resources.names import PEDIA_CLUSTERS, SYSTEM_NAMESPACE
from sandfleet.resources.registration import hub_objects
from sandfleet.resources.registration.account import Account
from sandfleet.resources.registration.connector_objects import Connector
from sandfleet.resources.registration.connector_setup import Setup
from sandfleet.resources.registration.contexts import cluster_id, connect
from sandfleet.resources.registration.errors import RegistrationError, in_hub, in_member, suggestion
from sandfleet.resources.registration.identity import is_another_member
from sandfleet.resources.registration.owned import Owned
from sandfleet.resources.registration.status import POLL_SECONDS

_UNCOUNTED = "any claimed sandboxes and offloaded pods, which could not be counted"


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
    confirm: Callable[[str], None],
    context: str | None = None,
    kubeconfig: str | None = None,
    system_namespace: str = SYSTEM_NAMESPACE,
) -> Unregistered:
    """Waits up to `seconds` until the PediaCluster is gone; with 0, not at all.

    If that would end workloads, `confirm` is told which, and raises unless they are to be given up.
    """
    if not is_subdomain(name):
        raise RegistrationError(f"{quoted(name)} cannot be the name of a cluster")
    cluster = hub_objects.pedia_cluster(name)
    secret = hub_objects.credentials_secret(name, system_namespace)
    with in_hub():
        present = await hub.get(PEDIA_CLUSTERS, "", name)
        hub_id = await cluster_id(hub)
    account, connector = Account(name, hub_id), Connector(name, hub_id)
    from_hub, from_member, member = [], [], None
    async with AsyncExitStack() as cleanup:
        if context is not None:
            member = await cleanup.enter_async_context(await connect(kubeconfig, context))
            with in_member(context):
                member_id = await cluster_id(member)
                is_another = present and await is_another_member(present, member, member_id, connector)
            if is_another:
                raise RegistrationError(f"the context {context} is not the cluster that was added as {name}")
        with in_hub():
            if present:
                if loss := await _what_would_end(hub, present, member, system_namespace):
                    confirm(loss)
                # With no wait, its credentials may go before cluster-synchro has looked for itself.
                await _delete(hub, present, seconds, abandon=bool(loss) or not seconds)
                from_hub.append(cluster)
            # The garbage collector may not be first, and knows nothing of an interrupted registration.
            if await secret.delete(hub) or (present and cluster.is_ours(present)):
                from_hub.append(secret)
        if member and context is not None:
            with in_member(context):
                from_member = [*await account.delete(member), *await connector.delete(member)]
    if not from_hub and not from_member:
        with in_hub():
            known = [obj["metadata"]["name"] async for obj in hub.items(PEDIA_CLUSTERS)]
        raise RegistrationError(f"no cluster named {name} is registered{suggestion(name, known)}")
    left = _made_in_member(present, account, connector) if context is None and secret in from_hub else []
    return Unregistered(list(map(str, from_hub)), list(map(str, from_member)), list(map(str, left)))


def _made_in_member(cluster: Json | None, account: Account, connector: Connector) -> list[Owned]:
    setup = Setup.read(cluster)
    if setup and setup.relays:
        return [*account.grant, *connector.objects, connector.relay_secret]
    return [*account.objects, *(connector.objects if setup else ())]


async def _what_would_end(hub: Kube, cluster: Json, kube: Kube | None, system_namespace: str) -> str | None:
    """Without the user's own access to the member, it asks with the hub's."""
    member = Member.read(HUB, cluster)
    guards = {*member.finalizers, *member.due_finalizers} & set(WORKLOAD_FINALIZERS)
    if not guards:
        return None
    if kube is None and member.annotations.get(CONNECTOR_ANNOTATION) == ALL:
        # The proxy's name means something else out here, and whoever has it must not be sent the password.
        return f"{_UNCOUNTED} (only the hub's services can use its connector; give --context)"
    try:
        async with AsyncExitStack() as cleanup:
            if kube is None:
                connection, _ = await read_connection(hub, system_namespace, cluster)
                kube = await cleanup.enter_async_context(Kube(connection.credentials(), None, "sandfleet"))
            return in_words(await count_workloads(kube, member.name, guards)) or None
    except (CredentialsError, KubeError) as error:
        return f"{_UNCOUNTED} ({error})"


async def _delete(hub: Kube, cluster: Json, seconds: float, *, abandon: bool) -> None:
    name, uid = cluster["metadata"]["name"], cluster["metadata"]["uid"]
    with suppress(NotFound):
        await hub.delete(PEDIA_CLUSTERS, "", name, uid=uid)
        if abandon:
            meta = {"uid": uid, "annotations": {ABANDON_ANNOTATION: "true"}}
            await hub.patch(PEDIA_CLUSTERS, "", name, {"metadata": meta})
    deadline = time.monotonic() + seconds
    while seconds and (now := await hub.get(PEDIA_CLUSTERS, "", name)) and now["metadata"]["uid"] == uid:
        if time.monotonic() > deadline:
            if draining := conditions.find(now.get("status") or {}, "Draining"):
                raise RegistrationError(f"{name} is being removed, and is {draining['message']}")
            raise RegistrationError(
                f"{name} is still being removed after {seconds:g} s. It goes once cluster-synchro has "
                "deleted its inventory: see `sandfleet status`, then repeat this command"
            )
        await asyncio.sleep(POLL_SECONDS)

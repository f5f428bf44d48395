"""What becomes of a namespace of ours in a member that no offloading wants there.

Its copies go, since the hub can make them again. The namespace and its volumes go only on request.
"""

import contextlib

from sandfleet.kube import Conflict, Denied, Key, NotFound, NotServed, Resource
from sandfleet.kube.resource import CONFIG_MAPS, ENDPOINT_SLICES, INGRESSES, PODS, SECRETS, SERVICES
from sandfleet.reflector.model.items import Item
from sandfleet.reflector.state import member_sandboxes
from sandfleet.reflector.state.links import NAMESPACE
from sandfleet.reflector.state.reflector_state import ReflectorState
from sandfleet.resources.fleet.members import Member
from sandfleet.resources.fleet.offloading import ORIGIN_LABEL, is_system_namespace
from sandfleet.resources.fleet.origin import origin_of
from sandfleet.resources.names import SANDBOX_SETS, SANDBOX_TEMPLATES
from sandfleet.runtime.controller.reconciler import NotYet

_REPLACEABLE = (PODS, SECRETS, INGRESSES, SERVICES, ENDPOINT_SLICES, CONFIG_MAPS)


async def withdraw(state: ReflectorState, member: Member, key: Key, mirror: Item) -> int:
    """`key` has the hub's namespace. Returns the number of sandboxes that hold it up."""
    remote, about = mirror.key.name, key._replace(name=key.namespace)
    if is_system_namespace(key.namespace, state.settings.system_namespace):
        await _delete_copies(state, mirror, SECRETS)  # No sandbox is worth leaving these there.
    left = 0
    with _unless_it_never_hosted(member):
        left = await member_sandboxes.drain(
            state.clusters.kube(member.name), remote, is_served=member.has_sandboxes
        )
    if left:
        return left
    found = state.links.offloading_of(key.namespace)
    if found and found.remote_namespace(state.hub_id) == remote and found.asks_to_delete(member.name):
        if state.is_leading() and await state.links.namespaces.remove(mirror):
            state.notices.withdraw(_topic(mirror), key)
            message = f"deleted the namespace {remote}, with all in it"
            state.notices.emit("reflection_deleted", "Namespace", about, message)
        return 0
    with _unless_it_never_hosted(member):
        await _delete_copies(state, mirror, SANDBOX_SETS, SANDBOX_TEMPLATES)
    await _delete_copies(state, mirror, *_REPLACEABLE)
    if state.notices.is_new_problem(_topic(mirror), key, (found.uid, found.generation) if found else ()):
        message = f"is not offloaded there; the namespace {remote} is kept, with its volumes"
        state.notices.emit("mirror_kept", "Namespace", about, message)
    return 0


def _topic(mirror: Item) -> str:
    return f"{NAMESPACE}/{mirror.key.name}"


def _unless_it_never_hosted(member: Member) -> contextlib.suppress:
    """One that has lost its label may still have sandboxes. One that never had it lacks the kinds."""
    return contextlib.suppress(*(() if member.has_sandboxes else (Denied, NotServed)))


async def _delete_copies(state: ReflectorState, mirror: Item, *resources: Resource) -> None:
    """Asks the member, since a kind that is switched off has no cache."""
    cluster, _, remote = mirror.key
    kube = state.clusters.kube(cluster)
    for resource in resources:
        async for obj in kube.items(resource, remote, labels=f"{ORIGIN_LABEL}={state.hub_id}"):
            if not state.is_leading() or state.links.into(cluster, remote):
                raise NotYet("the namespace is wanted again, or another replica leads")
            meta = obj["metadata"]
            if origin_of(cluster, obj, state.hub_id) and "deletionTimestamp" not in meta:
                with contextlib.suppress(NotFound, Conflict):
                    await kube.delete(resource, remote, meta["name"], uid=meta["uid"])

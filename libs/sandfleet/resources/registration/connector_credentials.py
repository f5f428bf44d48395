"""The life of a connector's credential: the hub lists its certificate, and only the member has its key."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace

from sandfleet.kube import Conflict, Json, Kube, Unavailable
from sandfleet.messages.labels import quoted
from sandfleet.resources.fleet.connector import MAX_CERTIFICATES, Credential, Enrolment, certificates_in
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.resources.registration.connector_objects import Connector, credential_fields
from sandfleet.resources.registration.connector_setup import annotations_of
from sandfleet.resources.registration.contexts import cluster_id, connect
from sandfleet.resources.registration.errors import RegistrationError, in_hub, in_member, suggestion
from sandfleet.resources.registration.identity import is_another_member
from sandfleet.resources.registration.owned import WRITE_TRIES
from sandfleet.resources.registration.server_certificate import trusted_by_connectors
from sandfleet.resources.registration.status import POLL_SECONDS


@dataclass(frozen=True)
class Rotated:
    fingerprint: str
    """Of the new certificate."""
    secret: Json | None
    """For somebody else to apply, if there was no context."""


def enrolment_of(cluster: Json | None) -> Enrolment:
    return Enrolment.read(annotations_of(cluster)) or Enrolment()


def is_listed(credential: Credential, enrolment: Enrolment) -> bool:
    """Whether a credential that was read from a member can be kept."""
    found = certificates_in(credential.certificate)
    return bool(credential.key and found) and found[0] in enrolment.certificates


def with_certificate(enrolment: Enrolment, certificate: str) -> Enrolment:
    """The oldest is likeliest to be in use, so of too many it is the second that goes."""
    listed = [*enrolment.certificates, certificate]
    if len(listed) > MAX_CERTIFICATES:
        del listed[1]
    return replace(enrolment, certificates=tuple(listed))


async def rotate(
    hub: Kube, name: str, *, context: str | None, kubeconfig: str | None, system_namespace: str
) -> Rotated:
    """Lists a new certificate beside the old. cluster-synchro drops the old once no link uses it."""
    new = Credential.new()

    def listing_it(enrolment: Enrolment) -> Enrolment:
        if not enrolment.certificates:
            raise RegistrationError(f"the connector of {name} is revoked; repeat `sandfleet clusters add`")
        return with_certificate(enrolment, new.certificate)

    with in_hub():
        cluster = await _with_connector(hub, name)
        connector = Connector(name, await cluster_id(hub))
        fields = credential_fields(new, await trusted_by_connectors(hub, system_namespace))
    async with AsyncExitStack() as cleanup:
        if context is None:
            await _change(hub, name, listing_it)
            return Rotated(new.fingerprint, connector.secret.as_new(fields))
        member = await cleanup.enter_async_context(await connect(kubeconfig, context))
        with in_member(context):
            if await is_another_member(cluster, member, await cluster_id(member), connector):
                raise RegistrationError(f"the context {context} is not the cluster that was added as {name}")
            await connector.secret.read(member)
            # The hub first, so that the connector never shows a certificate that is not listed.
            await _change(hub, name, listing_it)
            await connector.secret.write(member, fields)
    return Rotated(new.fingerprint, None)


async def revoke(hub: Kube, name: str) -> None:
    """The member keeps its annotation, so that nothing starts to dial its Pods' addresses directly."""
    await _change(hub, name, lambda enrolment: Enrolment(carries_api=enrolment.carries_api))


async def wait_for_link(hub: Kube, name: str, fingerprint: str, seconds: float) -> bool:
    """Whether a link has shown this certificate in time."""

    def is_linked(cluster: Json) -> bool:
        return fingerprint in (cluster.get("status") or {}).get("connector", {}).get("certificates", ())

    return await _wait(hub, name, is_linked, seconds)


async def wait_until_replaced(hub: Kube, name: str, fingerprint: str, seconds: float) -> bool:
    """Whether every certificate before this one has been dropped in time."""
    return await _wait(hub, name, lambda now: enrolment_of(now).fingerprints[:1] == [fingerprint], seconds)


async def _wait(hub: Kube, name: str, is_done: Callable[[Json], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    with in_hub():
        while True:
            with suppress(Unavailable):
                if (cluster := await hub.get(PEDIA_CLUSTERS, "", name)) is None:
                    raise RegistrationError(f"{name} was removed meanwhile")
                if is_done(cluster):
                    return True
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(POLL_SECONDS)


async def _change(hub: Kube, name: str, change: Callable[[Enrolment], Enrolment]) -> None:
    with in_hub():
        for _ in range(WRITE_TRIES):
            cluster = await _with_connector(hub, name)
            patch = {"metadata": {"annotations": change(enrolment_of(cluster)).annotations()}}
            with suppress(Conflict):
                await hub.patch(
                    PEDIA_CLUSTERS, "", name, patch, version=cluster["metadata"]["resourceVersion"]
                )
                return
    raise RegistrationError(f"{name} changed during each of {WRITE_TRIES} tries to write it; try again")


async def _with_connector(hub: Kube, name: str) -> Json:
    known = {cluster["metadata"]["name"]: cluster async for cluster in hub.items(PEDIA_CLUSTERS)}
    if name not in known:
        raise RegistrationError(f"no cluster named {quoted(name)} is registered{suggestion(name, known)}")
    if Enrolment.read(annotations_of(known[name])) is None:
        raise RegistrationError(f"{name} has no connector; `sandfleet clusters add --connector` gives it one")
    return known[name]

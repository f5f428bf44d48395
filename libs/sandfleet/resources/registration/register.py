"""Registers a member. Everything is checked before anything is written, and a repeat finishes the job."""

from dataclasses import replace

from sandfleet.kube import Json, Kube
from sandfleet.resources.fleet.connector import ALL, CONNECTOR_ANNOTATION, Credential
from sandfleet.resources.installation.install import InstallError, install_crds
from sandfleet.resources.registration import hub_objects
from sandfleet.resources.registration.account import HOSTED, Account
from sandfleet.resources.registration.addresses import overlapping_ranges
from sandfleet.resources.registration.connector_credentials import enrolment_of, is_listed
from sandfleet.resources.registration.connector_objects import Connector, credential_fields
from sandfleet.resources.registration.connector_setup import Setup, annotations_of
from sandfleet.resources.registration.contexts import Endpoint, cluster_id, connect, endpoint_of
from sandfleet.resources.registration.errors import RegistrationError, in_hub, in_member
from sandfleet.resources.registration.identity import is_another_member
from sandfleet.resources.registration.plan import Plan, Registered
from sandfleet.resources.registration.request import Request
from sandfleet.resources.registration.server_certificate import trusted_by_connectors
from sandfleet.resources.registration.sync_list import discover, resolve


async def register(hub: Kube, request: Request) -> Registered:
    if (context := request.context) is None:
        raise RegistrationError("name the member's context with --context, or give --print-manifest")
    plan = await Plan.make(hub, request)
    setup, account, connector = plan.setup, Account(plan.name, plan.hub_id), Connector(plan.name, plan.hub_id)
    if setup and setup.carries_api:
        endpoint = plan.through_connector(setup, None)
    else:
        endpoint = endpoint_of(request.kubeconfig, context, request.server)

    async with await connect(request.kubeconfig, context) as member:
        with in_member(context):
            member_id = await cluster_id(member)
            if member_id == plan.hub_id:
                raise RegistrationError(
                    f"the context {context} is the hub itself, which cannot be its own member. "
                    "If the hub is another cluster, name it with --hub-context"
                )
            if plan.present:
                await _refuse_another_member(plan.present, member, member_id, endpoint, connector)
            for owned in connector.objects if setup else ():
                await owned.read(member)
            overlap = await overlapping_ranges(member, hub) if request.sandboxes and not setup else None
            if request.sandboxes:
                await _install_hosted_kinds(member)
            catalogue = await discover(member)
            entries = resolve(plan.wanted, catalogue)
            token = await account.create(member, plan.rules(entries, catalogue))
            credential = await _install_connector(hub, member, plan, setup, connector) if setup else None
        new = (
            credential.certificate
            if credential and not is_listed(credential, enrolment_of(plan.present))
            else None
        )
        if setup and setup.carries_api:
            endpoint = replace(endpoint, ca=token.ca)
        await plan.write(hub, entries, endpoint, token.value, member_id=member_id, new_certificate=new)
        # Last, since the hub has used these until now.
        with in_member(context):
            if setup:
                await connector.relay_secret.delete(member)
            elif request.no_connector:
                await connector.delete(member)
    registered = plan.outcome(entries, endpoint, str(account.service_account))
    return replace(registered, overlap=overlap, fingerprint=credential.fingerprint if credential else None)


async def _install_connector(
    hub: Kube, member: Kube, plan: Plan, setup: Setup, connector: Connector
) -> Credential:
    with in_hub():
        trusted = await trusted_by_connectors(hub, plan.request.system_namespace)
    credential = await connector.credential_in(member)
    if not credential or not is_listed(credential, enrolment_of(plan.present)):
        credential = Credential.new()
    await connector.secret.write(member, credential_fields(credential, trusted))
    for owned, fields in connector.parts(setup, plan.image).items():
        await owned.write(member, fields)
    return credential


async def _install_hosted_kinds(member: Kube) -> None:
    try:
        await install_crds(member, HOSTED)
    except InstallError as error:
        raise RegistrationError(f"in the member: {error}") from None


async def _refuse_another_member(
    present: Json, member: Kube, member_id: str, endpoint: Endpoint, connector: Connector
) -> None:
    """A member may move to a new address, or be rebuilt at its old one. All behind connectors share one."""
    has_address = annotations_of(present).get(CONNECTOR_ANNOTATION) != ALL
    if has_address and present["spec"].get("apiserver") == endpoint.server:
        return
    is_unknown = has_address and hub_objects.recorded_member_id(present) is None
    if is_unknown or await is_another_member(present, member, member_id, connector):
        raise RegistrationError(
            f"{present['metadata']['name']} is already the name of another cluster; "
            "remove that first, or choose another --name"
        )

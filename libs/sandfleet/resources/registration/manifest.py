"""Registers a member that the administrator cannot reach, and returns the objects for somebody else to apply.

No token can be fetched from such a member. So its connector ends the hub's TLS with a certificate that is
made here, and makes the hub's calls under its own account.
"""

from dataclasses import dataclass, field, replace

from sandfleet.kube import Json, Kube
from sandfleet.kube.inline import decoded
from sandfleet.resources.certificates import self_signed
from sandfleet.resources.fleet.connector import RELAY_TOKEN_KEY, Credential, new_password, password_hash
from sandfleet.resources.installation.crds import definitions
from sandfleet.resources.names import SYSTEM_NAMESPACE
from sandfleet.resources.registration import hub_objects
from sandfleet.resources.registration.account import HOSTED, Account
from sandfleet.resources.registration.connector_credentials import enrolment_of
from sandfleet.resources.registration.connector_objects import Connector, credential_fields, secret_fields
from sandfleet.resources.registration.connector_setup import Setup
from sandfleet.resources.registration.errors import RegistrationError, in_hub
from sandfleet.resources.registration.plan import IN_CLUSTER_HOST, Plan, Registered
from sandfleet.resources.registration.request import Request
from sandfleet.resources.registration.server_certificate import trusted_by_connectors
from sandfleet.resources.registration.sync_list import as_if_served, discover, resolve


@dataclass(frozen=True)
class Manifest:
    registered: Registered
    objects: list[Json] = field(repr=False)
    has_credential: bool
    """Only the first has, since the hub does not keep the connector's key."""


async def register_by_manifest(hub: Kube, request: Request) -> Manifest:
    if request.context is not None:
        raise RegistrationError("--print-manifest is for a member without a --context; give it a --name")
    plan = await Plan.make(hub, request)
    setup = _checked_setup(plan)
    with in_hub():
        catalogue = as_if_served(plan.wanted, await discover(hub))
        entries = resolve(plan.wanted, catalogue)
        relay, token = _relay_credentials(plan)
        endpoint = plan.through_connector(setup, relay.certificate.encode())
        trusted = await trusted_by_connectors(hub, request.system_namespace)
    connector = Connector(plan.name, plan.hub_id)
    credential = None if enrolment_of(plan.present).certificates else Credential.new()
    hosted = set(map(str, HOSTED if plan.sandboxes else ()))
    objects = [
        {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": SYSTEM_NAMESPACE}},
        *(crd for crd in definitions() if crd["metadata"]["name"] in hosted),
        *Account(plan.name, plan.hub_id).granted_to(
            connector.service_account, plan.rules(entries, catalogue)
        ),
        *([connector.secret.as_new(credential_fields(credential, trusted))] if credential else ()),
        connector.relay_secret.as_new(secret_fields(relay.files | {RELAY_TOKEN_KEY: password_hash(token)})),
        *(owned.as_new(fields) for owned, fields in connector.parts(setup, plan.image).items()),
    ]
    new = credential.certificate if credential else None
    await plan.write(
        hub, entries, endpoint, token.encode(), member_id=None, new_certificate=new, relay_key=relay.key
    )
    registered = plan.outcome(entries, endpoint, str(connector.service_account))
    fingerprint = credential.fingerprint if credential else None
    return Manifest(replace(registered, fingerprint=fingerprint), objects, credential is not None)


def _checked_setup(plan: Plan) -> Setup:
    before = Setup.read(plan.present)
    if plan.present and not (before and before.relays):
        raise RegistrationError(
            f"{plan.name} is already the name of a cluster that was added with --context; "
            "use that again, remove the cluster first, or choose another --name"
        )
    if not plan.setup:
        raise RegistrationError("--print-manifest needs --connector HOST:PORT")
    if not plan.setup.carries_api:
        raise RegistrationError("--direct-api needs a token from the member, and so --context")
    return plan.setup


def _relay_credentials(plan: Plan) -> tuple[Credential, str]:
    """The certificate that the connector shows to the hub's services, and the token that they show to it."""
    kept, key = plan.kept_connection(), decoded(plan.stored, hub_objects.RELAY_KEY)
    if kept and kept.ca and kept.token and key:
        return Credential(kept.ca.decode(), key.decode()), kept.token.decode()
    return Credential(*self_signed("sandfleet-api-relay", [IN_CLUSTER_HOST])), new_password()

"""What a registration decides and writes in the hub, whether or not it can reach the member."""

from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from sandfleet.kube import CredentialsError, Json, Kube
from sandfleet.kube.inline import Connection, decoded, read_kubeconfig
from sandfleet.kube.resource import NAMESPACES
from sandfleet.resources.fleet.connector import Enrolment, api_proxy_url, new_password, password_hash
from sandfleet.resources.fleet.members import (
    NO_NAMESPACE,
    OPEN_TO_ANNOTATION,
    PRIORITY_ANNOTATION,
    SANDBOXES_LABEL,
)
from sandfleet.resources.registration import hub_objects
from sandfleet.resources.registration.account import offloading_rules, reading_rules, sandbox_rules
from sandfleet.resources.registration.connector_credentials import enrolment_of, with_certificate
from sandfleet.resources.registration.connector_setup import (
    SETUP_ANNOTATION,
    Setup,
    annotations_of,
    image_for,
    wanted_setup,
)
from sandfleet.resources.registration.contexts import Endpoint, cluster_id
from sandfleet.resources.registration.errors import RegistrationError, in_hub
from sandfleet.resources.registration.request import (
    Request,
    checked_name,
    checked_open_to,
    parsed_resources,
    sandboxes_label,
)
from sandfleet.resources.registration.sync_list import ANY, Catalogue, names_in

EVERYTHING = [{"group": ANY, "resources": [ANY]}]
# The API server as a connector reaches it. The user's address may be a proxy's, with another certificate.
IN_CLUSTER_HOST = "kubernetes.default.svc"


@dataclass(frozen=True, kw_only=True)
class Registered:
    """What a registration has set up."""

    name: str
    endpoint: Endpoint
    account: str
    resources: list[str]
    reads_everything: bool
    open_to: str | None = None
    """Unless None, the account may write."""
    sandboxes: str | None = None
    """The value of its label, if it has one."""
    overlap: str | None = None
    """A range of its pod addresses that the hub uses too."""
    connector: Setup | None = None
    connector_image: str = ""
    fingerprint: str | None = None
    """Of the certificate that its connector has been given."""


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """A request, checked and completed from what the hub has."""

    request: Request
    name: str
    hub_id: str
    wanted: list[Json]
    open_to: str | None
    sandboxes: str | None
    setup: Setup | None
    image: str
    present: Json | None
    stored: Json = field(default_factory=dict)
    """The data of the member's Secret in the hub."""

    @classmethod
    async def make(cls, hub: Kube, request: Request) -> Self:
        name, wanted, open_to = checked_name(request), parsed_resources(request), checked_open_to(request)
        with in_hub():
            hub_id = await cluster_id(hub)
            present = await hub_objects.pedia_cluster(name).read(hub)
            secret = await hub_objects.credentials_secret(name, request.system_namespace).read(hub)
            await hub.call("GET", NAMESPACES.path("", request.system_namespace))
            setup = wanted_setup(request, present)
            image = await image_for(hub, request.system_namespace, setup) if setup else ""
        sandboxes = sandboxes_label(request, present)
        # Closing a member stops its offloaded pods, so leaving the option out must not do that.
        open_to = open_to or annotations_of(present).get(OPEN_TO_ANNOTATION)
        return cls(
            request=request,
            name=name,
            hub_id=hub_id,
            wanted=wanted,
            open_to=open_to or (NO_NAMESPACE if sandboxes else None),
            sandboxes=sandboxes,
            setup=setup,
            image=image,
            present=present,
            stored=(secret or {}).get("data") or {},
        )

    def rules(self, entries: list[Json], catalogue: Catalogue) -> list[Json]:
        """The hub's rights in the member."""
        return [
            *reading_rules(EVERYTHING if self._reads_everything(entries) else entries, catalogue),
            *(offloading_rules() if self.open_to else ()),
            *(sandbox_rules() if self.sandboxes else ()),
        ]

    def kept_connection(self) -> Connection | None:
        """The stored way to the API server, if that leads through the connector and has not been revoked."""
        with suppress(CredentialsError, ValueError):
            connection = read_kubeconfig(decoded(self.stored, "kubeconfig") or b"")
            if enrolment_of(self.present).admits_to_api(_password_in(connection.proxy)):
                return connection
        return None

    def through_connector(self, setup: Setup, ca: bytes | None) -> Endpoint:
        if self.request.server is not None:
            raise RegistrationError(
                "the connector finds the API server itself, so --server needs --direct-api"
            )
        kept = self.kept_connection()
        proxy = api_proxy_url(setup.proxy, self.name, _password_in(kept.proxy) if kept else new_password())
        return Endpoint(
            server=f"https://{IN_CLUSTER_HOST}", ca=ca, insecure=False, server_name=None, proxy=proxy
        )

    async def write(
        self,
        hub: Kube,
        entries: list[Json],
        endpoint: Endpoint,
        token: bytes,
        *,
        member_id: str | None,
        new_certificate: str | None,
        relay_key: str | None = None,
    ) -> None:
        cluster = hub_objects.pedia_cluster(self.name)
        secret = hub_objects.credentials_secret(self.name, self.request.system_namespace)
        data = hub_objects.secret_data(endpoint, token)
        spec = hub_objects.connection_spec(endpoint, secret, data) | {
            "syncResources": entries,
            "syncAllCustomResources": self.request.all_custom_resources or None,
        }
        data |= hub_objects.relay_data(relay_key)
        annotations = {hub_objects.MEMBER_ID_ANNOTATION: member_id, OPEN_TO_ANNOTATION: self.open_to}
        if self.request.priority is not None:
            annotations[PRIORITY_ANNOTATION] = str(self.request.priority)
        with in_hub():
            # Read again, so as not to list a certificate that has been revoked or replaced meanwhile.
            listed = enrolment_of(await cluster.read(hub))
            listed = with_certificate(listed, new_certificate) if new_certificate else listed
            annotations |= self._connector_annotations(endpoint, listed.certificates)
            # The Secret first, so that cluster-synchro never finds it missing. Its owner gets a UID later.
            await secret.write(
                hub, {"data": data}, ownerReferences=hub_objects.owner_references(self.present)
            )
            written = await cluster.write(
                hub, {"spec": spec}, {SANDBOXES_LABEL: self.sandboxes}, annotations=annotations
            )
            await secret.write(hub, {"data": data}, ownerReferences=hub_objects.owner_references(written))

    def outcome(self, entries: list[Json], endpoint: Endpoint, account: str) -> Registered:
        return Registered(
            name=self.name,
            endpoint=endpoint,
            account=account,
            resources=names_in(entries),
            reads_everything=self._reads_everything(entries),
            open_to=self.open_to,
            sandboxes=self.sandboxes,
            connector=self.setup,
            connector_image=self.image,
        )

    def _reads_everything(self, entries: list[Json]) -> bool:
        return self.request.grant_all_reads or self.request.all_custom_resources or entries == EVERYTHING

    def _connector_annotations(self, endpoint: Endpoint, certificates: tuple[str, ...]) -> Json:
        if not self.setup:
            return dict.fromkeys((SETUP_ANNOTATION, *Enrolment().annotations()))
        hashes = (password_hash(_password_in(endpoint.proxy)),) if self.setup.carries_api else ()
        enrolment = Enrolment(self.setup.carries_api, certificates, hashes)
        return {SETUP_ANNOTATION: self.setup.encode().decode(), **enrolment.annotations()}


def _password_in(proxy: str | None) -> str:
    return urlsplit(proxy or "").password or ""

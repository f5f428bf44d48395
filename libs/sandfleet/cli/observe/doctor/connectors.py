"""Checks of members' connectors, and of the certificates at both ends of their links."""

from collections.abc import Collection, Iterator
from datetime import UTC, datetime, timedelta

from cryptography import x509

from sandfleet.cli.observe.doctor.findings import Finding, failed, ok, some, warning
from sandfleet.kube import Json, Kube, NotServed
from sandfleet.resources.fleet.connector import CERTIFICATE_KEY, SERVER_SECRET, Enrolment, certificates_in
from sandfleet.resources.keys.generated import Values, read_secret
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.resources.registration import summarise
from sandfleet.resources.registration.connector_setup import annotations_of
from sandfleet.resources.registration.server_certificate import NEXT_CERTIFICATE

CHECK = "connectors"
NOTICE = timedelta(days=90)


async def check(kube: Kube, namespace: str, deployed: Collection[str]) -> list[Finding]:
    """It has no row unless a member has a connector."""
    try:
        members = [each async for each in kube.items(PEDIA_CLUSTERS) if Enrolment.read(annotations_of(each))]
    except NotServed:
        return []
    if not members:
        return []
    return judge(members, await read_secret(kube, namespace, SERVER_SECRET), deployed, datetime.now(UTC))


def judge(members: list[Json], server: Values, deployed: Collection[str], now: datetime) -> list[Finding]:
    """`server` are the values of the connector-server's Secret."""
    names = some([member["metadata"]["name"] for member in members])
    if "connector-server" not in deployed:
        advice = "Set the chart's services.connector-server.enabled, or add them again with --no-connector."
        return [failed(CHECK, f"there is no connector-server for {names}", advice)]
    faults = [*_of_server(server, now), *(each for member in members for each in _of_member(member, now))]
    return faults or [ok(CHECK, f"linked: {names}")]


def _of_server(values: Values, now: datetime) -> Iterator[Finding]:
    advice = "Run `sandfleet clusters rotate-connector-server`, and do what it prints."
    if NEXT_CERTIFICATE in values:
        yield warning(CHECK, "the connector-server's rotation is not finished", advice)
    elif day := _ends_soon(values.get(CERTIFICATE_KEY, ""), now):
        yield warning(CHECK, f"the connector-server's certificate ends on {day}", advice)


def _of_member(member: Json, now: datetime) -> Iterator[Finding]:
    name, listed = (
        member["metadata"]["name"],
        (Enrolment.read(annotations_of(member)) or Enrolment()).certificates,
    )
    rotate = f"`sandfleet clusters rotate-connector {name}`"
    if not listed:
        yield warning(CHECK, f"the connector of {name} is revoked", "Repeat its `sandfleet clusters add`.")
        return
    if not summarise(member).links:
        advice = "Its log in the member says why. It must be able to reach the Service sandfleet-connectors."
        yield failed(CHECK, f"the connector of {name} has no link", advice)
    if len(listed) > 1:
        advice = f"Have the manifest from {rotate} applied, or wait for the old links to close."
        yield warning(CHECK, f"the rotation of {name} is not finished, so an old credential works", advice)
    elif day := _ends_soon(listed[0], now):
        yield warning(CHECK, f"the certificate of {name} ends on {day}", f"Run {rotate}.")


def _ends_soon(text: str, now: datetime) -> str | None:
    ends = [
        x509.load_pem_x509_certificate(each.encode()).not_valid_after_utc for each in certificates_in(text)
    ]
    return f"{ends[0]:%Y-%m-%d}" if ends and ends[0] - now < NOTICE else None

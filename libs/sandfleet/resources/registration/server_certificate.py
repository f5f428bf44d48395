"""The connector-server's certificate, which is replaced in two steps so that no connector loses its link."""

from sandfleet.kube import Kube
from sandfleet.resources.fleet.connector import (
    CERTIFICATE_KEY,
    PRIVATE_KEY_KEY,
    SERVER_SECRET,
    Credential,
    Enrolment,
    ensure_server_credential,
    joined,
)
from sandfleet.resources.keys.generated import Values, change_secret, read_secret
from sandfleet.resources.names import PEDIA_CLUSTERS
from sandfleet.resources.registration.connector_setup import annotations_of
from sandfleet.resources.registration.errors import RegistrationError

NEXT_CERTIFICATE = "next.crt"
NEXT_KEY = "next.key"
# The fingerprints of the connectors' certificates that were given out without the next one.
EARLIER_CONNECTORS = "next.unaware"


async def trusted_by_connectors(hub: Kube, namespace: str) -> str:
    """The certificate that the server has, and the one that it is about to have."""
    current = await ensure_server_credential(hub, namespace)
    upcoming = (await read_secret(hub, namespace, SERVER_SECRET)).get(NEXT_CERTIFICATE)
    return joined(filter(None, (current.certificate, upcoming)))


async def prepare_next(hub: Kube, namespace: str) -> list[str]:
    """Makes the next certificate if there is none. Returns the members that have yet to be given it."""
    await ensure_server_credential(hub, namespace)
    listed, new = await _fingerprints(hub), Credential.new()
    unaware = " ".join(each for fingerprints in listed.values() for each in fingerprints)
    defaults = {NEXT_CERTIFICATE: new.certificate, NEXT_KEY: new.key, EARLIER_CONNECTORS: unaware}
    return _unaware(listed, await change_secret(hub, namespace, SERVER_SECRET, defaults.__or__))


async def switch_to_next(hub: Kube, namespace: str) -> None:
    listed = await _fingerprints(hub)

    def switched(values: Values) -> Values:
        if NEXT_CERTIFICATE not in values:
            raise RegistrationError("there is no next certificate: run this command without --finish first")
        if unaware := _unaware(listed, values):
            raise RegistrationError(
                f"these members would lose their links: {', '.join(unaware)}. "
                "Run `sandfleet clusters rotate-connector` or `revoke-connector` for each"
            )
        return {CERTIFICATE_KEY: values[NEXT_CERTIFICATE], PRIVATE_KEY_KEY: values[NEXT_KEY]}

    await change_secret(hub, namespace, SERVER_SECRET, switched)


async def _fingerprints(hub: Kube) -> dict[str, list[str]]:
    return {
        cluster["metadata"]["name"]: enrolment.fingerprints
        async for cluster in hub.items(PEDIA_CLUSTERS)
        if (enrolment := Enrolment.read(annotations_of(cluster)))
    }


def _unaware(listed: dict[str, list[str]], values: Values) -> list[str]:
    earlier = set(values[EARLIER_CONNECTORS].split())
    return sorted(name for name, fingerprints in listed.items() if earlier.intersection(fingerprints))

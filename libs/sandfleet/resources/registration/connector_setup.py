"""How a member's connector was set up. Its PediaCluster keeps that, so that a repeat needs no options."""

import re
from typing import Self

from pydantic import ValidationError

from sandfleet.kube import Json, Kube
from sandfleet.kube.resource import DEPLOYMENTS
from sandfleet.messages.base import Model
from sandfleet.messages.labels import is_subdomain, quoted
from sandfleet.resources.fleet.connector import CONNECTOR_ANNOTATION, LINK_PORT, PROXY_PORT
from sandfleet.resources.registration.errors import RegistrationError
from sandfleet.resources.registration.request import Request

SETUP_ANNOTATION = "sandfleet.io/connector-setup"
# The chart's Deployment, and its Service for the hub's own calls.
SERVER_NAME = "sandfleet-connector-server"

_ADDRESS = re.compile(r"(?:[A-Za-z0-9][A-Za-z0-9.-]{0,252}|\[[0-9A-Fa-f:.]{2,45}\]):([0-9]{1,5})")
_IMAGE = re.compile(r"[A-Za-z0-9\[][A-Za-z0-9._:/@\[\]-]{0,511}")


class Setup(Model):
    hub: str
    """The host and port that the connector dials."""
    proxy: str
    """The host and port at which the hub's services reach the connector-server."""
    carries_api: bool = True
    relays: bool = False
    """Whether the connector makes the hub's API calls under its own account, since the hub has no token."""
    image: str | None = None
    """By default the one that the connector-server runs."""
    pull_secret: str | None = None

    @classmethod
    def read(cls, cluster: Json | None) -> Self | None:
        try:
            return cls.model_validate_json(annotations_of(cluster).get(SETUP_ANNOTATION, ""))
        except ValidationError:
            return None


def annotations_of(cluster: Json | None) -> dict[str, str]:
    return (cluster["metadata"].get("annotations") or {}) if cluster else {}


def wanted_setup(request: Request, present: Json | None) -> Setup | None:
    """The request's options over those that the member has. None if it is to be dialled directly."""
    options = {
        "--connector": request.connector,
        "--direct-api": request.direct_api or None,
        "--connector-image": request.connector_image,
        "--connector-pull-secret": request.connector_pull_secret,
        "--connector-proxy": request.connector_proxy,
    }
    given = [flag for flag, value in options.items() if value is not None]
    before = Setup.read(present)
    if request.no_connector:
        if given:
            raise RegistrationError(f"--no-connector does not go with {given[0]}")
        return None
    if request.connector is not None:
        hub = request.connector
    elif before:
        hub = before.hub
    elif CONNECTOR_ANNOTATION in annotations_of(present):
        raise RegistrationError("the member has a connector: give --connector HOST:PORT, or --no-connector")
    elif given:
        raise RegistrationError(f"{given[0]} needs --connector HOST:PORT")
    else:
        return None
    before = before or Setup(hub=hub, proxy=f"{SERVER_NAME}.{request.system_namespace}.svc:{PROXY_PORT}")
    setup = Setup(
        hub=_checked_address("--connector", hub, LINK_PORT),
        proxy=_checked_address("--connector-proxy", request.connector_proxy or before.proxy, PROXY_PORT),
        carries_api=before.carries_api if request.direct_api is None else not request.direct_api,
        relays=request.context is None,
        image=_kept(request.connector_image, before.image),
        pull_secret=_kept(request.connector_pull_secret, before.pull_secret),
    )
    if setup.image and not _IMAGE.fullmatch(setup.image):
        raise RegistrationError(f"--connector-image: {quoted(setup.image)} is not the name of an image")
    if setup.pull_secret and not is_subdomain(setup.pull_secret):
        raise RegistrationError(
            f"--connector-pull-secret: {quoted(setup.pull_secret)} is not a Secret's name"
        )
    return setup


async def image_for(hub: Kube, namespace: str, setup: Setup) -> str:
    if setup.image:
        return setup.image
    if not (server := await hub.get(DEPLOYMENTS, namespace, SERVER_NAME)):
        raise RegistrationError(
            f"the hub has no Deployment {namespace}/{SERVER_NAME}. Set the chart's "
            "services.connector-server.enabled, or give --connector-image if you run it in another way"
        )
    containers = server["spec"]["template"]["spec"]["containers"]
    return str(
        next((each for each in containers if each["name"] == "connector-server"), containers[0])["image"]
    )


def _kept(given: str | None, before: str | None) -> str | None:
    """An empty option goes back to the default."""
    return before if given is None else given or None


def _checked_address(flag: str, address: str, usual_port: int) -> str:
    if (found := _ADDRESS.fullmatch(address)) and 0 < int(found[1]) < 1 << 16:
        return address
    # Not quoted, since a URL may hold a password.
    raise RegistrationError(f"{flag} must be a host and a port, such as hub.example.com:{usual_port}")

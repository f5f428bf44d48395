"""Who may call: the holder of a client certificate that may command every kubelet of the hub."""

import asyncio
import ssl
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import structlog

from sandfleet.kube import Kube, KubeError
from sandfleet.kube.refusals import Refusal
from sandfleet.kube.resource import ACCESS_REVIEWS, CONFIG_MAPS
from sandfleet.kubelet_api.settings import KubeletApiSettings
from sandfleet.kubelet_api.tls import ServerTls
from sandfleet.messages.labels import quoted
from sandfleet.runtime.telemetry.readiness import Gate

# Where an API server publishes its --client-ca-file.
AUTHORITY_NAMESPACE, AUTHORITY_CONFIG_MAP = "kube-system", "extension-apiserver-authentication"
REREAD_SECONDS = 30
RETRY_SECONDS = 2
# A kubelet asks less: `get` for a GET, which monitoring often has, and only for its own Node.
NEEDED_RIGHT = {"verb": "create", "group": "", "version": "v1", "resource": "nodes", "subresource": "proxy"}

log = structlog.get_logger()


class Caller(NamedTuple):
    user: str
    groups: list[str]


def caller_of(certificate: dict[str, Any] | None) -> Caller | None:
    """As Kubernetes reads a verified certificate."""
    subject = [pair for part in (certificate or {}).get("subject", ()) for pair in part]
    names = [value for field, value in subject if field == "commonName"]
    groups = [value for field, value in subject if field == "organizationName"]
    return Caller(names[-1], [*groups, "system:authenticated"]) if names and names[-1] else None


class Callers:
    def __init__(self, hub: Kube, settings: KubeletApiSettings, tls: ServerTls, gate: Gate) -> None:
        self._hub = hub
        self._settings = settings
        self._tls = tls
        self._gate = gate
        self._problem: str | None = "it has not been read yet"

    async def read_authority(self) -> None:
        """While the hub does not answer, the last one stays. Without a usable one, everybody is refused."""
        try:
            self._tls.trust(await self._authorities())
        except KubeError as error:
            problem = str(error) if self._problem else None
        except ssl.SSLError:
            problem = "it is not a PEM certificate"
            self._tls.trust("")
        except (OSError, LookupError) as error:
            problem = str(error)
            self._tls.trust("")
        else:
            problem = None
        if problem and problem != self._problem:
            log.error("every caller is refused, for lack of a client authority", why=problem)
        self._problem = problem
        self._gate.close(problem) if problem else self._gate.open()

    async def follow_authority(self) -> NoReturn:
        while True:
            await asyncio.sleep(RETRY_SECONDS if self._problem else REREAD_SECONDS)
            await self.read_authority()

    async def check(self, certificate: dict[str, Any] | None) -> None:
        """Refuses with 403, the only such status whose text an API server passes on to kubectl."""
        if self._problem:
            raise Refusal(403, f"there is no client authority to check the caller by: {self._problem}")
        if not (caller := caller_of(certificate)):
            raise Refusal(
                403,
                "only the hub's API server may call, with its --kubelet-client-certificate, and none came",
            )
        if (names := self._settings.allowed_names) and caller.user not in names:
            raise Refusal(403, f"the caller {quoted(caller.user)} is not among the --caller-names")
        review = {
            "apiVersion": ACCESS_REVIEWS.api_version,
            "kind": "SubjectAccessReview",
            "metadata": {},
            "spec": {"user": caller.user, "groups": caller.groups, "resourceAttributes": NEEDED_RIGHT},
        }
        try:
            verdict = await self._hub.create(ACCESS_REVIEWS, review)
        except KubeError as error:
            raise Refusal(502, f"the hub could not say whether the caller is allowed: {error}") from None
        if not verdict.get("status", {}).get("allowed"):
            raise Refusal(403, f"the caller {quoted(caller.user)} may not create nodes/proxy in the hub")

    async def _authorities(self) -> str:
        if file := self._settings.client_ca_file:
            text, lack = Path(file).read_text("ascii", "ignore"), f"{file} is empty"
        else:
            published = await self._hub.get(CONFIG_MAPS, AUTHORITY_NAMESPACE, AUTHORITY_CONFIG_MAP) or {}
            text = published.get("data", {}).get("client-ca-file", "").encode("ascii", "ignore").decode()
            lack = "the hub's API server publishes none, so give kubelet-api a --client-ca-file"
        if not text.strip():
            raise LookupError(lack)
        return text

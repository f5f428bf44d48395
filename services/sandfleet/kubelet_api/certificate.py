"""A serving certificate that the hub signs, as it does a kubelet's. Its key never leaves the process."""

import asyncio
import base64
import ipaddress
from contextlib import suppress
from datetime import UTC, datetime
from typing import NoReturn

import structlog
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sandfleet.kube import Conflict, Denied, Json, Kube, KubeError, Resource
from sandfleet.kubelet_api.tls import ServerTls
from sandfleet.resources import conditions, names
from sandfleet.resources.certificates import new_key, pem_of
from sandfleet.runtime.telemetry.health import StartError
from sandfleet.runtime.telemetry.readiness import Gate

SIGNING_REQUESTS = Resource("certificates.k8s.io", "v1", "certificatesigningrequests")
SIGNER = "kubernetes.io/kubelet-serving"
NAME = "sandfleet-kubelet-api"
# The signer takes no other form. The certificate is good for serving alone, so it is nobody's login.
SUBJECT = f"CN=system:node:{NAME},O=system:nodes"
RENEWAL_SHARE = 2 / 3
POLL_SECONDS = 1
MIN_RENEWAL_SECONDS = 60

log = structlog.get_logger()


def signing_request(key: ec.EllipticCurvePrivateKey, ip: str) -> Json:
    request = (
        x509.CertificateSigningRequestBuilder(x509.Name.from_rfc4514_string(SUBJECT))
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(ip))]), critical=False
        )
        .sign(key, hashes.SHA256())
    )
    return {
        "metadata": {"generateName": f"{NAME}-", "labels": {names.MANAGED_BY_LABEL: names.MANAGER}},
        "spec": {
            "request": base64.b64encode(request.public_bytes(serialization.Encoding.PEM)).decode(),
            "signerName": SIGNER,
            "usages": ["digital signature", "server auth"],
        },
    }


class SignedCertificate:
    def __init__(self, hub: Kube, ip: str, tls: ServerTls, gate: Gate) -> None:
        self._hub = hub
        self._ip = ip
        self._tls = tls
        self._gate = gate
        self._expires: datetime | None = None
        self._waiting_for = ""

    async def obtain(self) -> None:
        """Waits for approval for as long as it takes. A denied request stands until it is deleted."""
        key, name = new_key(), ""
        while True:
            try:
                found = await self._hub.get(SIGNING_REQUESTS, "", name) if name else None
                found = found or await self._hub.create(SIGNING_REQUESTS, signing_request(key, self._ip))
                name = found["metadata"]["name"]
                if issued := found.get("status", {}).get("certificate"):
                    break
                self._report(await self._advance(found))
            except KubeError as error:
                self._report(str(error))
            await asyncio.sleep(POLL_SECONDS)
        chain = base64.b64decode(issued)
        self._tls.use_certificate(chain + b"\n" + pem_of(key).encode())
        self._expires = x509.load_pem_x509_certificates(chain)[0].not_valid_after_utc
        self._gate.open()
        log.info("has a signed certificate", request=name, expires=self._expires.isoformat())

    async def keep_renewed(self) -> NoReturn:
        while True:
            await asyncio.sleep(max(self._seconds_left() * RENEWAL_SHARE, MIN_RENEWAL_SECONDS))
            try:
                async with asyncio.timeout(self._seconds_left()):
                    await self.obtain()
            except TimeoutError:
                raise StartError(f"the serving certificate has expired: {self._waiting_for}") from None

    async def _advance(self, request: Json) -> str:
        """Approves it if the administrator has granted that. Returns what it waits for."""
        name, status = request["metadata"]["name"], request.get("status", {})
        for outcome in ("Denied", "Failed"):
            if ended := conditions.find(status, outcome):
                why = ended.get("message") or ended.get("reason")
                return f"{outcome.lower()} ({why}). To ask again: kubectl delete csr {name}"
        if not conditions.find(status, "Approved"):
            approval = {"type": "Approved", "status": "True", "reason": "GrantedByAdministrator"}
            try:
                with suppress(Conflict):
                    await self._hub.patch(
                        SIGNING_REQUESTS,
                        "",
                        name,
                        {"status": {"conditions": [approval]}},
                        version=request["metadata"]["resourceVersion"],
                        subresource="approval",
                    )
            except Denied:
                return f"it needs approval: kubectl certificate approve {name}"
        return f"the hub's signer for {SIGNER} has yet to sign {name}"

    def _seconds_left(self) -> float:
        assert self._expires
        return (self._expires - datetime.now(UTC)).total_seconds()

    def _report(self, waiting_for: str) -> None:
        if waiting_for != self._waiting_for:
            log.warning("waiting for a serving certificate", why=waiting_for)
        self._waiting_for = waiting_for
        if not self._expires:
            self._gate.close(waiting_for)
